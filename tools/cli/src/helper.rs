//! Init's own program, run in a sandbox to take an archive or to give one.

use std::io::{self, Cursor, Read, Write};
use std::thread;

use anyhow::{Result, ensure};
use coppice_api::{ExecRequest, routes};
use coppice_client::{Client, Event, Stream};

const LONGEST_COMPLAINT: usize = 8 << 10;
const TOO_OLD: &str =
    "the sandbox is from an earlier release, whose init copies only whole folders";

/// Reading it gives its stdout, and fails if it does.
pub struct Helper {
    call: Stream,
    unread: Cursor<Vec<u8>>,
    complaint: Vec<u8>,
    ended: bool,
    failure: Option<anyhow::Error>,
}

impl Helper {
    pub fn start(client: Client, id: &str, request: ExecRequest) -> Result<Self> {
        let request = ExecRequest { interactive: Some(true), ..request };
        let call = client.open(routes::EXEC.at([id]), &request)?;
        Ok(Self { call, unread: Cursor::default(), complaint: vec![], ended: false, failure: None })
    }

    /// Gives it its whole input, and waits for its end.
    pub fn feed(self, write: impl FnOnce(&mut dyn Write) -> Result<()> + Send) -> Result<()> {
        let input = self.call.input();
        thread::scope(|scope| {
            let writer = scope.spawn(move || {
                let mut gate = Gate { input: input.clone(), refused: false };
                let written = write(&mut gate);
                let _ = if written.is_ok() { input.close() } else { input.abort() };
                // If the sandbox stopped listening, it has the better account of why.
                if gate.refused { Ok(()) } else { written }
            });
            let finished = self.finish();
            writer.join().unwrap_or(Ok(())).and(finished)
        })
    }

    /// If it fails meanwhile, that is the error.
    pub fn read_with<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self);
        let value = self.failure.take().map_or(value, Err)?;
        self.finish().map(|()| value)
    }

    pub fn copy_to(self, out: &mut dyn Write) -> Result<()> {
        self.read_with(|output| Ok(io::copy(output, out).map(drop)?))
    }

    fn finish(mut self) -> Result<()> {
        while !self.ended {
            self.advance()?;
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        match self.call.receive()? {
            Event::Stdout(bytes) => self.unread = Cursor::new(bytes),
            Event::Stderr(bytes) => {
                self.complaint.extend(bytes.iter().take(LONGEST_COMPLAINT - self.complaint.len()));
            }
            Event::End(reply) => {
                self.ended = true;
                let complaint = String::from_utf8_lossy(&self.complaint);
                let why = complaint.trim().trim_start_matches("coppice-init: ");
                let why = reply.guest_failure.as_deref().unwrap_or(why);
                let code = reply.exit_code;
                ensure!(code == 0 || !why.is_empty(), "the copy ended early, with status {code}");
                ensure!(!why.starts_with("not PID 1"), TOO_OLD);
                ensure!(code == 0, "in the sandbox: {why}");
            }
        }
        Ok(())
    }
}

impl Read for Helper {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.unread.read(buffer)?;
            if len > 0 || self.ended {
                return Ok(len);
            }
            if let Err(failure) = self.advance() {
                self.ended = true;
                self.failure = Some(failure);
                return Err(io::Error::other("the sandbox stopped sending"));
            }
        }
    }
}

/// Notes whether a write failed.
struct Gate {
    input: coppice_client::Input,
    refused: bool,
}

impl Write for Gate {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.input.write(bytes).inspect_err(|_| self.refused = true)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
