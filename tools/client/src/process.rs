//! A monitor's process, for as long as its owner wants it.

use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::{Client, Error};

/// Why a monitor did not come up.
#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    /// The program could not be run, or waited for.
    #[error("cannot run {}: {}", .0.display(), .1)]
    Run(PathBuf, io::Error),
    /// It ended before its socket accepted a connection.
    #[error("{} ended before it was ready ({})", .0.display(), .1)]
    Ended(PathBuf, ExitStatus),
    /// Its socket accepted no connection in time.
    #[error("{} was not ready in time: {}", .0.display(), .1)]
    Slow(PathBuf, Error),
}

/// A running `coppice-vmm` or Firecracker, which is killed when this is dropped.
#[derive(Debug)]
pub struct VmmProcess {
    child: Child,
    socket: PathBuf,
}

impl VmmProcess {
    /// Runs `command` with `--api-sock SOCKET` added, and returns it with its first connection.
    ///
    /// The caller sets the other flags, and pipes stdin and stdout if it wants the serial console.
    /// The socket is polled closely at first, since the wait is part of what the benchmark times.
    pub fn spawn(
        command: &mut Command,
        socket: &Path,
        limit: Duration,
    ) -> Result<(Self, Client), SpawnError> {
        let program = PathBuf::from(command.get_program());
        let failed = |error| SpawnError::Run(program.clone(), error);
        let start = Instant::now();
        let child = command.arg("--api-sock").arg(socket).spawn().map_err(failed)?;
        let mut process = Self { child, socket: socket.into() };
        loop {
            let refusal = match process.connect() {
                Ok(client) => return Ok((process, client)),
                Err(refusal) => refusal,
            };
            if let Some(status) = process.try_wait().map_err(failed)? {
                return Err(SpawnError::Ended(program, status));
            }
            if start.elapsed() > limit {
                return Err(SpawnError::Slow(program, refusal));
            }
            thread::sleep(start.elapsed() / 200);
        }
    }

    /// Opens another connection.
    pub fn connect(&self) -> Result<Client, Error> {
        Client::connect(&self.socket)
    }

    /// The control socket.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// The process's id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Takes the serial console's input, if it was piped.
    pub fn take_stdin(&mut self) -> Option<ChildStdin> {
        self.child.stdin.take()
    }

    /// Takes the serial console's output, if it was piped.
    pub fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.child.stdout.take()
    }

    /// How the process ended, if it has.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }
}

impl Drop for VmmProcess {
    fn drop(&mut self) {
        // These fail only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
        // A killed monitor leaves its socket, where the next one would refuse to listen. One that
        // still answers is somebody else's.
        if self.connect().is_err() && is_socket(&self.socket) {
            let _ = std::fs::remove_file(&self.socket);
        }
    }
}

fn is_socket(path: &Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
}
