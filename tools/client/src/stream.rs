//! The streaming form of a call: frames of a kind, a big-endian length and a payload.

use std::io::{self, BufReader, Chain, Cursor, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;

use crate::Error;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const END: u8 = 3;
const RESIZE: u8 = 4;
const SIGNAL: u8 = 5;
const LONGEST_FRAME: u32 = 8 << 20;

/// What a streaming call says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Output on its stdout, or its terminal.
    Stdout(Vec<u8>),
    /// Output on its stderr.
    Stderr(Vec<u8>),
    /// The last: the reply that it would have had without streaming, less the output.
    End(Value),
}

/// A call in progress. Dropping it hangs up.
#[derive(Debug)]
pub struct Stream {
    socket: PathBuf,
    frames: BufReader<Chain<Cursor<Vec<u8>>, UnixStream>>,
    input: Input,
}

/// The sending side of a [`Stream`], for any number of threads. It fails once the call is over.
#[derive(Clone, Debug)]
pub struct Input(Arc<Mutex<UnixStream>>);

impl Stream {
    pub(crate) fn new(socket: PathBuf, stream: UnixStream, early: Vec<u8>) -> io::Result<Self> {
        let input = Input(Arc::new(stream.try_clone()?.into()));
        Ok(Self { socket, frames: BufReader::new(Cursor::new(early).chain(stream)), input })
    }

    /// Its sending side.
    pub fn input(&self) -> Input {
        self.input.clone()
    }

    /// Waits for the next event. A call that ends in an error gives an [`Error::Api`].
    pub fn receive(&mut self) -> Result<Event, Error> {
        let event = self.frame();
        match event.map_err(|cause| Error::Transport { socket: self.socket.clone(), cause })? {
            Event::End(reply) if reply["fault_message"].is_string() => {
                Err(Error::api(101, reply.to_string().as_bytes()))
            }
            event => Ok(event),
        }
    }

    fn frame(&mut self) -> io::Result<Event> {
        let mut head = [0; 5];
        self.frames.read_exact(&mut head)?;
        let [kind, len @ ..] = head;
        let len = u32::from_be_bytes(len);
        if len > LONGEST_FRAME || !(STDOUT..=END).contains(&kind) {
            return Err(io::Error::new(ErrorKind::InvalidData, "the reply has a malformed frame"));
        }
        let mut payload = vec![0; len as usize];
        self.frames.read_exact(&mut payload)?;
        Ok(match kind {
            STDOUT => Event::Stdout(payload),
            STDERR => Event::Stderr(payload),
            _ => Event::End(serde_json::from_slice(&payload)?),
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.frames.get_ref().get_ref().1.shutdown(Shutdown::Both);
    }
}

impl Input {
    /// Ends the call's input.
    pub fn close(&self) -> io::Result<()> {
        self.send(STDIN, &[])
    }

    /// Changes the size of its terminal.
    pub fn resize(&self, rows: u16, cols: u16) -> io::Result<()> {
        self.send(RESIZE, [rows.to_be_bytes(), cols.to_be_bytes()].as_flattened())
    }

    /// Sends a signal to all its processes.
    pub fn signal(&self, signal: u8) -> io::Result<()> {
        self.send(SIGNAL, &[signal])
    }

    /// Hangs up, so that the call is killed and never sees its input end.
    pub fn abort(&self) -> io::Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).shutdown(Shutdown::Write)
    }

    fn send(&self, kind: u8, payload: &[u8]) -> io::Result<()> {
        let frame = [&[kind][..], &(payload.len() as u32).to_be_bytes(), payload].concat();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(&frame)
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(64 << 10)];
        if !chunk.is_empty() {
            self.send(STDIN, chunk)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
