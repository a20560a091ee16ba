//! The streaming form of a call.

use std::io::{self, BufReader, Chain, Cursor, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Mutex, PoisonError};

use coppice_api::Outcome;
use coppice_api::frames::{End, HEAD, Kind, decode_head};
use socket2::Socket;

use crate::endpoint::Endpoint;
use crate::error::Error;

const LONGEST_FRAME: usize = 8 << 20;

/// What a streaming call says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Output on its stdout, or its terminal.
    Stdout(Vec<u8>),
    /// Output on its stderr.
    Stderr(Vec<u8>),
    /// The last: the reply that it would have had without streaming, less the output.
    End(Outcome),
}

/// A call in progress. Dropping it hangs up.
#[derive(Debug)]
pub struct Stream {
    endpoint: Endpoint,
    frames: BufReader<Chain<Cursor<Vec<u8>>, Socket>>,
    input: Input,
}

/// The sending side of a [`Stream`], for any number of threads. It fails once the call is over.
#[derive(Clone, Debug)]
pub struct Input(Arc<Mutex<Socket>>);

impl Stream {
    pub(crate) fn new(endpoint: Endpoint, stream: Socket, early: Vec<u8>) -> io::Result<Self> {
        let input = Input(Arc::new(stream.try_clone()?.into()));
        Ok(Self { endpoint, frames: BufReader::new(Cursor::new(early).chain(stream)), input })
    }

    /// Its sending side.
    pub fn input(&self) -> Input {
        self.input.clone()
    }

    /// Waits for the next event. A call that ends in an error gives an [`Error::Api`].
    pub fn receive(&mut self) -> Result<Event, Error> {
        let broken =
            |endpoint: &Endpoint, cause| Error::Transport { endpoint: endpoint.clone(), cause };
        match self.frame().map_err(|cause| broken(&self.endpoint, cause))? {
            (Kind::Stdout, payload) => Ok(Event::Stdout(payload)),
            (Kind::Stderr, payload) => Ok(Event::Stderr(payload)),
            (_, payload) => match serde_json::from_slice(&payload) {
                Ok(End::Outcome(outcome)) => Ok(Event::End(outcome)),
                Ok(End::Fault(_)) => Err(Error::api(101, &payload)),
                Err(error) => Err(broken(&self.endpoint, error.into())),
            },
        }
    }

    fn frame(&mut self) -> io::Result<(Kind, Vec<u8>)> {
        let mut head = [0; HEAD];
        self.frames.read_exact(&mut head)?;
        let (Some(kind @ (Kind::Stdout | Kind::Stderr | Kind::End)), len @ ..=LONGEST_FRAME) =
            decode_head(head)
        else {
            return Err(io::Error::new(ErrorKind::InvalidData, "the reply has a malformed frame"));
        };
        let mut payload = vec![0; len];
        self.frames.read_exact(&mut payload)?;
        Ok((kind, payload))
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
        self.send(Kind::Stdin, &[])
    }

    /// Changes the size of its terminal.
    pub fn resize(&self, rows: u16, cols: u16) -> io::Result<()> {
        self.send(Kind::Resize, [rows.to_be_bytes(), cols.to_be_bytes()].as_flattened())
    }

    /// Sends a signal to all its processes.
    pub fn signal(&self, signal: u8) -> io::Result<()> {
        self.send(Kind::Signal, &[signal])
    }

    /// Hangs up, so that the call is killed and never sees its input end.
    pub fn abort(&self) -> io::Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).shutdown(Shutdown::Write)
    }

    fn send(&self, kind: Kind, payload: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(&kind.frame(payload))
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(64 << 10)];
        if !chunk.is_empty() {
            self.send(Kind::Stdin, chunk)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
