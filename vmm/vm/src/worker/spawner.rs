//! The process that starts processes for a monitor, which may start none once it is confined.
//!
//! It is the same program, run afresh, so that it has none of the monitor's memory, descriptors or
//! environment. It has one thread, and a worker is a fork of it. So is its *standby*, which waits for
//! its end and then takes its place. All that it ever hears is which of two things to start.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use coppice_api::{Result, host};
use coppice_uplink::CERTIFICATES;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::SocketType;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::{Deserialize, Serialize};

use super::inside;
use super::wire::{self, Wire};

/// Its `argv[0]`.
const NAME: &str = "coppice-spawner";
const NO_SECCOMP: &str = "--no-seccomp";
/// How long a request may wait for room in the socket.
const SEND_LIMIT: Duration = Duration::from_secs(10);

/// A running spawner. It ends when the last copy of this is dropped.
#[derive(Clone, Debug)]
pub struct Spawner(Arc<OwnedFd>);

#[derive(Serialize, Deserialize)]
enum Request {
    /// With its control socket, its service socket and its lifeline.
    Worker,
    /// With its control socket.
    NetworkHelper,
}

struct Server {
    monitor: Wire,
    /// It is closed when the standby ends, and tells that of our own end.
    standby: Option<OwnedFd>,
    network_helper: OsString,
    /// The file of those that the helper trusts, if not the system's.
    certificates: Option<OsString>,
    seccomp: bool,
}

impl Spawner {
    /// Runs `program` as a spawner. That must be this very program, whose `main` begins with
    /// [`Self::run_if_asked`]. This must come before the process is confined.
    ///
    /// The spawner can run `network_helper` again if that ends. Its workers' system calls are
    /// filtered if `seccomp` is set.
    pub fn start(program: &Path, network_helper: Option<&Path>, seccomp: bool) -> Result<Self> {
        let start = || {
            let (ours, theirs) = wire::pair(SocketType::SEQPACKET)?;
            set_socket_timeout(&ours, Timeout::Send, Some(SEND_LIMIT))?;
            let mut command = Command::new(program);
            command.arg0(NAME).arg(network_helper.unwrap_or(Path::new("")));
            // Not a variable, since every worker would inherit that.
            command.arg(coppice_uplink::certificates().unwrap_or_default());
            command.args((!seccomp).then_some(NO_SECCOMP));
            // Its stdout is a pipe that nobody reads, since a jail has no /dev/null.
            command.env_clear();
            command.stdin(theirs).stdout(Stdio::piped()).process_group(0).spawn()?;
            io::Result::Ok(Self(Arc::new(ours)))
        };
        start().map_err(host(&format!("run {program:?} to start workers")))
    }

    /// If this process was started as a spawner, serves as that and never returns.
    pub fn run_if_asked() {
        let mut arguments = std::env::args_os();
        if arguments.next().is_none_or(|name| name != NAME) {
            return;
        }
        let network_helper = arguments.next().unwrap_or_default();
        let certificates = arguments.next().filter(|file| !file.is_empty());
        let seccomp = arguments.next().is_none_or(|flag| flag != NO_SECCOMP);
        let server =
            |monitor| Server { monitor, standby: None, network_helper, certificates, seccomp };
        let served = take_socket().and_then(|socket| server(Wire::new(socket)).serve());
        if let Err(error) = &served {
            let _ = writeln!(io::stderr(), "{NAME}: {error}");
        }
        // SAFETY: it ends the process. A worker's threads are not to see its destructors run.
        unsafe { libc::_exit(served.is_err().into()) }
    }

    /// Has the network helper run again, with this end of a new control socket.
    pub fn start_network_helper(&self, control: BorrowedFd<'_>) -> io::Result<()> {
        self.ask(&Request::NetworkHelper, &[control])
    }

    pub(super) fn start_worker(&self, ends: [OwnedFd; 3]) -> io::Result<()> {
        self.ask(&Request::Worker, &ends.each_ref().map(AsFd::as_fd))
    }

    fn ask(&self, request: &Request, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        wire::send(self.0.as_fd(), request, files, &mut || false).map_err(|error| {
            if error.kind() != io::ErrorKind::BrokenPipe {
                return error;
            }
            io::Error::other("the spawner and its standby have both ended: restart the monitor")
        })
    }
}

/// Moves the socket off stdin, and lets go of all else that was inherited.
fn take_socket() -> io::Result<OwnedFd> {
    std::env::set_current_dir("/")?;
    rustix::thread::set_name(c"coppice-spawner")?;
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: nothing here owns a descriptor yet, and no handler is installed.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        // So the kernel reaps the children.
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        // A service manager sends these to every process, and the monitor then needs its workers
        // in order to save their guests.
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::signal(signal, libc::SIG_IGN);
        }
    }
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    Ok(socket)
}

impl Server {
    /// Returns when the monitor has ended; and in a worker, when that has.
    fn serve(mut self) -> io::Result<()> {
        loop {
            if self.standby.is_none() {
                self.fork_standby();
            }
            let watched = [self.monitor.as_fd()].into_iter();
            let watched = watched.chain(self.standby.as_ref().map(AsFd::as_fd));
            let mut watched: Vec<_> =
                watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            retry_on_intr(|| poll(&mut watched, None))?;
            let events = watched[0].revents();
            if events.contains(PollFlags::HUP) {
                return Ok(());
            } else if events.is_empty() {
                self.standby = None;
                continue;
            }
            match self.monitor.receive()? {
                Request::NetworkHelper => report("the network helper", self.run_network_helper()),
                Request::Worker => {
                    let ends = [(); 3].map(|()| self.monitor.take_file());
                    let [Ok(control), Ok(service), Ok(lifeline)] = ends else { continue };
                    match fork() {
                        Ok(Side::Child) => {
                            let seccomp = self.seccomp;
                            drop(self);
                            return inside::run([control, service, lifeline], seccomp);
                        }
                        forked => report("a worker", forked.map(drop)),
                    }
                }
            }
        }
    }

    /// In the standby, this returns only when its turn has come and it has a standby of its own.
    fn fork_standby(&mut self) {
        while !self.has_monitor_ended() {
            let forked = wire::pair(SocketType::STREAM).and_then(|ends| Ok((fork()?, ends)));
            match forked {
                Ok((Side::Parent, (ours, _))) => return self.standby = Some(ours),
                Ok((Side::Child, (spawners, ours))) => {
                    drop(spawners);
                    let _ = retry_on_intr(|| rustix::io::read(&ours, &mut [0]));
                }
                // It is tried again after the next request.
                Err(error) => return report("a standby", Err(error)),
            }
        }
    }

    fn has_monitor_ended(&self) -> bool {
        let watched = &mut [PollFd::new(&self.monitor, PollFlags::empty())];
        poll(watched, Some(&Default::default())) == Ok(1)
    }

    fn run_network_helper(&mut self) -> io::Result<()> {
        let control: OwnedFd = self.monitor.take_file()?;
        let environment = self.certificates.iter().map(|file| (CERTIFICATES, file));
        Command::new(&self.network_helper).envs(environment).stdin(control).spawn().map(drop)
    }
}

enum Side {
    Parent,
    Child,
}

fn fork() -> io::Result<Side> {
    // SAFETY: this process has one thread, so the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(Side::Child),
        _ => Ok(Side::Parent),
    }
}

/// The monitor only sees a socket close.
fn report(what: &str, started: io::Result<()>) {
    if let Err(error) = started {
        let _ = writeln!(io::stderr(), "{NAME}: cannot start {what}: {error}");
    }
}
