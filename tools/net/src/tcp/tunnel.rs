//! Asking a proxy for a tunnel, on a socket that has connected to it.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

pub struct Handshake {
    reply: Vec<u8>,
    pub deadline: Instant,
}

impl Handshake {
    /// If the request does not go, the socket has failed, and reading it says so.
    pub fn begin(socket: &OwnedFd, request: &str) -> Self {
        let _ = rustix::io::write(socket, request.as_bytes());
        Self { reply: Vec::new(), deadline: Instant::now() + PATIENCE }
    }

    /// Whether the tunnel is open yet, or why it will not be.
    pub fn advance(&mut self, socket: &OwnedFd, now: Instant) -> Result<bool, String> {
        // A byte at a time, since what follows the reply is the guest's.
        let mut byte = [0];
        while !self.reply.ends_with(b"\n\r\n") && !self.reply.ends_with(b"\n\n") {
            match rustix::io::read(socket, &mut byte) {
                Ok(1) if self.reply.len() < MAX_REPLY => self.reply.extend(byte),
                Err(Errno::AGAIN) if now < self.deadline => return Ok(false),
                _ => return Err("the proxy gave no whole answer".into()),
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        match response.parse(&self.reply).ok().and(response.code) {
            Some(200..300) => Ok(true),
            Some(status) => Err(format!("the proxy answered with the status {status}")),
            None => Err("the proxy's answer is not HTTP".into()),
        }
    }
}
