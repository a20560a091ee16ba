//! Starting a user's program, on pipes or on a terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::sync::Arc;

use rustix::process::{Gid, Uid, ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tokio::process::{Child, Command};

use super::messages::{Size, Start};
use crate::environment;
use crate::error::{Result, invalid};
use crate::pipe::Pipe;
use crate::user::User;

/// Our ends of a child's streams.
pub struct Streams {
    pub input: Option<Arc<Pipe>>,
    /// Each with its name in an event.
    pub outputs: Vec<(&'static str, Arc<Pipe>)>,
}

pub fn spawn(request: &Start, user: &User) -> Result<(Child, Streams)> {
    let config = &request.process;
    let account = &user.0;
    let cwd = user.working_folder(config.cwd.as_deref())?;
    if !cwd.is_dir() {
        return Err(invalid(format_args!("the cwd {cwd:?} is not a folder")));
    }
    let (streams, theirs) = match request.pty {
        Some(terminal) => open_terminal(terminal.size)?,
        None => open_pipes(request.stdin.unwrap_or(true))?,
    };
    // Opening /dev/stdout opens the pipe anew, which only its owner may do.
    for end in theirs.iter().skip(usize::from(streams.input.is_none())) {
        fchown(end, Some(account.uid), Some(account.gid))?;
    }
    let [stdin, stdout, stderr] = theirs;

    let mut command = Command::new(&config.cmd);
    command.args(&config.args).current_dir(cwd).stdin(stdin).stdout(stdout).stderr(stderr);
    command.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
    command.envs(environment::read()?).envs(&config.envs);
    let has_terminal = request.pty.is_some();
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
    let prepare = move || {
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        Ok(set_thread_uid(uid)?)
    };
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(prepare) };
    let child = command.spawn();
    let child =
        child.map_err(|error| invalid(format_args!("cannot run {:?}: {error}", config.cmd)))?;
    Ok((child, streams))
}

pub fn resize(terminal: &Pipe, Size { rows, cols }: Size) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}

fn open_pipes(has_input: bool) -> io::Result<(Streams, [OwnedFd; 3])> {
    let (stdout, their_stdout) = Pipe::from_child()?;
    let (stderr, their_stderr) = Pipe::from_child()?;
    let (input, their_input) = if has_input {
        let (theirs, ours) = io::pipe()?;
        (Some(Pipe::new(ours)?.into()), theirs.into())
    } else {
        (None, File::open("/dev/null")?.into())
    };
    let outputs = vec![("stdout", stdout.into()), ("stderr", stderr.into())];
    Ok((Streams { input, outputs }, [their_input, their_stdout, their_stderr]))
}

fn open_terminal(size: Size) -> io::Result<(Streams, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = Arc::new(Pipe::new(openpt(flags)?)?);
    unlockpt(&ours)?;
    resize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let streams = Streams { input: Some(ours.clone()), outputs: vec![("pty", ours)] };
    Ok((streams, [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}
