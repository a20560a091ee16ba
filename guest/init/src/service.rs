//! Services: warm programs that take each call as a connection to the socket on their stdin.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use coppice_protocol::{Exec, INIT, Program};
use rustix::fs::{Mode, OFlags, fchmod, open, unlink};
use rustix::io;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Pid;

/// Where a socket is for the moment between its creation and ours of a handle on it.
const SCRATCH: &str = "/run/.coppice-service";
/// The Wasm runner, which comes in the same initramfs as init.
const RUNNER: [&str; 2] = ["/run/coppice/coppice-wasm", "serve"];
/// An interpreter and its keeper.
const INTERPRETER_PROCESSES: usize = 2;

/// Which service a call is for.
#[derive(PartialEq, Eq)]
pub struct Name(Exec);

impl Name {
    /// `None` for an ordinary program.
    pub fn of(exec: &Exec) -> Result<Option<Self>> {
        let Program::Argv(argv) = &exec.program else { return Ok(None) };
        let argv = match argv.as_slice() {
            [init, command, rest @ ..] if init == INIT => match (command.as_str(), rest) {
                ("service", argv) => argv.to_vec(),
                ("warm" | "cell", [language]) => {
                    vec![INIT.into(), "interpreter".into(), language.clone()]
                }
                _ => return Ok(None),
            },
            _ => return Ok(None),
        };
        ensure!(!argv.is_empty(), "a service needs a program");
        Ok(Some(Self(Exec {
            program: Program::Argv(argv),
            stdin: false,
            timeout_ms: None,
            output_limit: 0,
            now_ns: 0,
            ..exec.clone()
        })))
    }

    /// How to start it.
    pub fn exec(&self) -> &Exec {
        &self.0
    }

    /// Whether a connection to it can carry one [`Exchange`](crate::exchange::Exchange) after another.
    pub fn keeps_connections(&self) -> bool {
        matches!(&self.0.program, Program::Argv(argv) if *argv == RUNNER)
    }

    pub fn is_interpreter(&self) -> bool {
        matches!(&self.0.program, Program::Argv(argv)
            if argv.starts_with(&[INIT.into(), "interpreter".into()]))
    }
}

pub struct Service {
    pub name: Name,
    /// The socket's file, which has no name: nothing can delete it, and no other user reach it.
    socket: OwnedFd,
    stat: Option<File>,
    /// Whether it may, for a user.
    pub works_between_calls: bool,
    /// A connection that the last call left free.
    pub spare: Option<OwnedFd>,
}

impl Service {
    /// Also returns the listening socket.
    pub fn listen(name: Name) -> io::Result<(Self, OwnedFd)> {
        let listener = stream_socket(SocketFlags::empty())?;
        fchmod(&listener, Mode::RUSR | Mode::WUSR)?;
        let _ = unlink(SCRATCH);
        net::bind(&listener, &SocketAddrUnix::new(SCRATCH)?)?;
        let socket = open(SCRATCH, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        unlink(SCRATCH)?;
        net::listen(&listener, libc::SOMAXCONN)?;
        let works_between_calls = !name.is_interpreter() && !name.keeps_connections();
        Ok((Self { name, socket, stat: None, works_between_calls, spare: None }, listener))
    }

    pub fn connect(&mut self) -> io::Result<OwnedFd> {
        if self.is_exiting() {
            return Err(io::Errno::CONNREFUSED);
        } else if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        let stream = stream_socket(SocketFlags::NONBLOCK)?;
        let path = format!("/proc/self/fd/{}", self.socket.as_raw_fd());
        net::connect(&stream, &SocketAddrUnix::new(path)?)?;
        Ok(stream)
    }

    pub fn runs_as(&mut self, pid: Pid) {
        self.stat = File::open(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok();
    }

    /// A process that is killed closes its connections some time later, and can be reaped later
    /// still. This tells that from a service that works, and from the end of an answer.
    pub fn is_exiting(&self) -> bool {
        const PF_EXITING_OR_SIGNALED: u64 = 0x404;
        const SIGKILL_PENDING: u64 = 1 << (libc::SIGKILL - 1);
        let mut bytes = [0; 512];
        let len = self.stat.as_ref().and_then(|stat| stat.read_at(&mut bytes, 0).ok());
        let after_name = bytes[..len.unwrap_or(0)].rsplit(|&byte| byte == b')').next();
        let fields = str::from_utf8(after_name.unwrap_or_default()).unwrap_or_default();
        // By its number in proc_pid_stat(5), where the name is the second.
        let field = |n: usize| fields.split_whitespace().nth(n - 3)?.parse::<u64>().ok();
        let has = |n, bits| field(n).is_some_and(|value| value & bits != 0);
        has(9, PF_EXITING_OR_SIGNALED) || has(31, SIGKILL_PENDING)
    }

    /// Whether a cgroup of this many processes holds one that a user's code started.
    pub fn has_users_processes(&self, count: impl FnOnce() -> usize) -> bool {
        self.name.is_interpreter() && count() > INTERPRETER_PROCESSES
    }
}

fn stream_socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)
}
