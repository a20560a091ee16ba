//! A call's stdout and stderr, which share one limit and outlive its instance.

use std::sync::Arc;

use bytes::Bytes;
use coppice_wasm_wire::End;
use parking_lot::Mutex;
use wasmtime::Result;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamError};

use super::Halt;

/// Well below what a message can hold.
const MAX_OUTPUT: u64 = 16 << 20;

#[derive(Clone)]
pub struct Output(Arc<Mutex<Buffers>>);

struct Buffers {
    streams: [Vec<u8>; 2],
    room: usize,
}

/// Where an instance's streams lead: to the output of whichever call it serves.
#[derive(Clone)]
pub struct Outlet(Arc<Mutex<Output>>);

#[derive(Clone)]
pub struct Stream(Outlet, usize);

impl Output {
    pub fn new(limit: u64) -> Self {
        let room = limit.min(MAX_OUTPUT) as usize;
        Self(Arc::new(Mutex::new(Buffers { streams: Default::default(), room })))
    }

    /// Keeps what fits of stdout (0) or stderr (1), and ends the call if that is not all.
    pub fn append(&self, stream: usize, bytes: &[u8]) -> Result<()> {
        let mut buffers = self.0.lock();
        let fits = bytes.len().min(buffers.room);
        buffers.room -= fits;
        buffers.streams[stream].extend_from_slice(&bytes[..fits]);
        if fits < bytes.len() { Err(Halt(End::TooMuchOutput).into()) } else { Ok(()) }
    }

    pub fn take(&self) -> [Vec<u8>; 2] {
        std::mem::take(&mut self.0.lock().streams)
    }
}

impl Outlet {
    pub fn new(output: &Output) -> Self {
        Self(Arc::new(Mutex::new(output.clone())))
    }

    pub fn lead_to(&self, output: &Output) {
        *self.0.lock() = output.clone();
    }

    pub fn stdout(&self) -> Stream {
        Stream(self.clone(), 0)
    }

    pub fn stderr(&self) -> Stream {
        Stream(self.clone(), 1)
    }
}

impl Stream {
    pub fn append(&self, bytes: &[u8]) -> Result<()> {
        let Self(Outlet(output), stream) = self;
        output.lock().append(*stream, bytes)
    }
}

impl OutputStream for Stream {
    fn write(&mut self, bytes: Bytes) -> Result<(), StreamError> {
        self.append(&bytes).map_err(StreamError::Trap)
    }

    fn flush(&mut self) -> Result<(), StreamError> {
        Ok(())
    }

    fn check_write(&mut self) -> Result<usize, StreamError> {
        Ok(1 << 20)
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Stream {
    async fn ready(&mut self) {}
}

impl IsTerminal for Stream {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Stream {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 asks for this, and it is not linked.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(tokio::io::empty())
    }
}
