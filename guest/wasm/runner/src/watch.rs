//! Noticing what a confined program is denied. The walls do the denying, and this only looks on.
//!
//! A seccomp filter stops the program at each call that could write a file or reach the network. We
//! read its arguments, report the first denial of each kind on stderr, and let the call go ahead.

mod attempt;
mod filter;

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use coppice_wasm_wire::DENIAL_MARK;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, PidfdFlags, Signal, kill_current_process_group, pidfd_open};
use wasmtime::Result;
use wasmtime::error::Context;

use attempt::Denial;

#[derive(Clone, Copy)]
pub struct Watch {
    /// Whether to watch for the network, which the program then lacks.
    pub network: bool,
    /// Whether its first denial ends it.
    pub halt: bool,
}

impl Watch {
    /// Runs `command`, which first calls `confine`, and returns its exit code as a shell has it.
    pub fn run(self, mut command: Command, confine: fn() -> Result<()>) -> Result<i32> {
        let (ours, theirs) = UnixStream::pair()?;
        let prepare = move || {
            confine()
                .inspect_err(|error| {
                    eprintln!("coppice-wasm: cannot give up privileges: {error:#}")
                })
                .map_err(|_| io::Error::from(io::ErrorKind::PermissionDenied))?;
            send(&theirs, &filter::install(self.network)?)
        };
        // SAFETY: this process has one thread, so the child inherits no held lock.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let listener = receive(&ours)?;
        let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
        let mut reported = Vec::new();
        self.serve(&listener, Some(&ended), &mut reported)?;
        let status = child.wait()?;

        // What it left behind would fail at every watched call if nobody answered.
        let mut unused = [PollFd::new(&listener, PollFlags::HUP)];
        // SAFETY: as above.
        if poll(&mut unused, Some(&Timespec::default()))? == 0 && unsafe { libc::fork() } == 0 {
            self.serve(&listener, None, &mut reported)?;
        }
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
    }

    /// Answers until `ended` is ready, or no process has the filter.
    fn serve(
        self,
        listener: &OwnedFd,
        ended: Option<&OwnedFd>,
        reported: &mut Vec<&str>,
    ) -> Result<()> {
        loop {
            let sources = [listener].into_iter().chain(ended);
            let mut ready: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
            let has_ended = ready.get(1).is_some_and(|fd| !fd.revents().is_empty());
            if has_ended || !ready[0].revents().contains(PollFlags::IN) {
                return Ok(());
            }
            // SAFETY: the structure is all integers, and the kernel wants zeros in it.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the request fills one such structure. It fails if the caller has just died.
            if unsafe {
                libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
            } != 0
            {
                continue;
            }
            if let Some(Denial { kind, target }) = attempt::judge(&call)
                && !reported.contains(&kind)
            {
                reported.push(kind);
                let _ = io::stderr()
                    .write_all(format!("{DENIAL_MARK}{kind}\0{target:.512}\0").as_bytes());
                if self.halt {
                    kill_current_process_group(Signal::KILL)?;
                }
            }
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
            // SAFETY: the request reads one such structure.
            unsafe {
                libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer)
            };
        }
    }
}

fn send(socket: &UnixStream, fd: &OwnedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let fds = [fd.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).map(drop)?)
}

fn receive(socket: &UnixStream) -> Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    fd.context("it sent no filter")
}
