//! Replies.

use coppice_api::{Error, ErrorKind, Fault, Result};
use serde::Serialize;

pub struct Response {
    pub status: u16,
    content_type: &'static str,
    body: Vec<u8>,
    /// The process ends once this is sent.
    pub last: bool,
}

impl Response {
    pub fn empty() -> Self {
        Self { status: 204, content_type: "", body: Vec::new(), last: false }
    }

    pub fn farewell() -> Self {
        Self { last: true, ..Self::empty() }
    }

    pub fn json(value: &impl Serialize) -> Result<Self> {
        let body = serde_json::to_vec(value).map_err(|error| ErrorKind::Host.caused_by(error))?;
        Ok(Self::ok("application/json", body))
    }

    pub fn bytes(body: Vec<u8>) -> Self {
        Self::ok("application/octet-stream", body)
    }

    pub fn text(body: Vec<u8>) -> Self {
        Self::ok("text/plain; version=0.0.4; charset=utf-8", body)
    }

    pub fn fault(error: Error) -> Self {
        let body = serde_json::json!(Fault::from(&error)).to_string();
        Self::ok("application/json", body.into()).with_status(error.kind().http_status())
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    fn ok(content_type: &'static str, body: Vec<u8>) -> Self {
        Self { status: 200, content_type, body, last: false }
    }

    /// The head of a reply of bytes that follow in chunks.
    pub fn chunked_head(keep_alive: bool) -> Vec<u8> {
        let connection = if keep_alive { "keep-alive" } else { "close" };
        let head = format!(
            "HTTP/1.1 200 OK\r\nServer: Coppice\r\nConnection: {connection}\r\n\
             Content-Type: application/octet-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        );
        head.into()
    }

    /// The bytes to send, in one piece so that the client wakes once.
    pub fn encode(&self, keep_alive: bool) -> Vec<u8> {
        let Self { status, content_type, body, .. } = self;
        let reason = match status {
            200 => "OK",
            204 => "No Content",
            400 => "Bad Request",
            404 => "Not Found",
            409 => "Conflict",
            413 => "Payload Too Large",
            429 => "Too Many Requests",
            502 => "Bad Gateway",
            _ => "Internal Server Error",
        };
        let connection = if keep_alive { "keep-alive" } else { "close" };
        let mut head = format!(
            "HTTP/1.1 {status} {reason}\r\nServer: Coppice\r\nConnection: {connection}\r\n"
        );
        if *status != 204 {
            head += &format!("Content-Type: {content_type}\r\nContent-Length: {}\r\n", body.len());
        }
        [head.as_bytes(), b"\r\n", body].concat()
    }
}
