//! Starting the server, once for each guest.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_protocol::PORT_SOCKETS;

use crate::{environment, server, user};

const PORT: u16 = 49983;

/// Takes on the variables on stdin, and returns once a server listens.
///
/// The server runs anything as root, so it has no TCP port: only root can open its socket.
pub fn start() -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(PORT_SOCKETS)?;
    let lock = File::open(PORT_SOCKETS)?;
    lock.lock()?;
    environment::extend(&io::read_to_string(io::stdin())?).context("cannot set the variables")?;
    let path = format!("{PORT_SOCKETS}/{PORT}");
    if UnixStream::connect(&path).is_ok() {
        return Ok(());
    }
    allow_sudo().context("cannot set up sudo")?;
    // A server that was killed has left its socket.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {path}"))?;
    let mut server = Command::new(std::env::current_exe()?);
    server.arg("serve").stdin(OwnedFd::from(listener)).stdout(Stdio::null());
    server.spawn().map(drop).context("cannot start the server")
}

/// Serves the listener on stdin.
pub fn serve() -> Result<()> {
    survive_lack_of_memory().context("cannot set what a lack of memory kills")?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(async { server::run(listener.try_into()?).await })?)
}

/// Programs that were written for E2B count on this.
pub fn allow_sudo() -> io::Result<()> {
    match File::options().write(true).create_new(true).mode(0o440).open("/etc/sudoers.d/e2b") {
        Ok(mut file) => writeln!(file, "{} ALL=(ALL:ALL) NOPASSWD: ALL", user::USUAL),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// Init has a call's processes die together, and all of ours are one call's.
fn survive_lack_of_memory() -> io::Result<()> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let cgroup = membership.trim().trim_start_matches("0::");
    fs::write(format!("/sys/fs/cgroup{cgroup}/memory.oom.group"), "0")
}
