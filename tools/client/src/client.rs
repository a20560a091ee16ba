//! Requests and replies on one kept-alive connection.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde_json::Value;

use crate::Stream;
use crate::response::ResponseReader;

/// The longest path that fits in a socket's address.
const MAX_SOCKET_PATH: usize = 107;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The monitor answered with an error.
    #[error("{fault_message}")]
    Api {
        /// The HTTP status.
        status: u16,
        /// Such as `not_found`. Empty from Firecracker, which has no codes.
        code: String,
        /// The cause, in words.
        fault_message: String,
    },
    /// Nothing accepted the connection.
    #[error("cannot connect to {}: {cause}", socket.display())]
    Connect {
        /// The control socket.
        socket: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The connection broke, timed out, or carried something else than HTTP and JSON.
    #[error("no reply from {}: {cause}", socket.display())]
    Transport {
        /// The control socket.
        socket: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn api(status: u16, body: &[u8]) -> Self {
        let fault: Value = serde_json::from_slice(body).unwrap_or_default();
        Self::Api {
            status,
            code: fault["code"].as_str().unwrap_or_default().into(),
            fault_message: match fault["fault_message"].as_str() {
                Some(message) => message.into(),
                None => format!("HTTP {status}: {}", String::from_utf8_lossy(body)),
            },
        }
    }

    /// The monitor's code for the error, if it answered.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Api { code, .. } => Some(code),
            _ => None,
        }
    }
}

/// A connection to a control socket. It is of no further use after an [`Error::Transport`].
///
/// A reply with no body is [`Value::Null`]. Put any user's text in a path through [`segment`].
#[derive(Debug)]
pub struct Client {
    socket: PathBuf,
    stream: UnixStream,
    reader: ResponseReader,
}

/// Hangs up a [`Client`] from another thread, which cancels its call.
#[derive(Debug)]
pub struct Canceller(UnixStream);

impl Canceller {
    /// Whoever waits for a reply gets an [`Error::Transport`].
    pub fn cancel(&self) {
        // It fails only if the connection is closed already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Client {
    /// Connects, with no limit on how long a reply may take.
    pub fn connect(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        let socket = socket.into();
        match connect(&socket) {
            Ok(stream) => Ok(Self { socket, stream, reader: ResponseReader::default() }),
            Err(cause) => Err(Error::Connect { socket, cause }),
        }
    }

    /// The path that this client connected to.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Limits each wait to read or write.
    pub fn set_timeout(&self, limit: Option<Duration>) -> Result<(), Error> {
        let set = self.stream.set_read_timeout(limit);
        set.and_then(|()| self.stream.set_write_timeout(limit)).map_err(|e| self.broken(e))
    }

    /// A way to hang up. The connection stays open for as long as that is kept.
    pub fn canceller(&self) -> Result<Canceller, Error> {
        self.stream.try_clone().map(Canceller).map_err(|e| self.broken(e))
    }

    /// Sends a `GET`.
    pub fn get(&mut self, path: &str) -> Result<Value, Error> {
        self.request("GET", path, None)
    }

    /// Sends a `GET` whose reply is text, not JSON.
    pub fn get_text(&mut self, path: &str) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.get_bytes(path)?).into_owned())
    }

    /// Sends a `GET` whose reply is any bytes.
    pub fn get_bytes(&mut self, path: &str) -> Result<Vec<u8>, Error> {
        self.send("GET", path, None)?;
        self.receive_bytes()
    }

    /// Sends a `GET` for a file of any size, and hangs up once it has the first `length` bytes.
    pub fn get_start(mut self, path: &str, length: usize) -> Result<Vec<u8>, Error> {
        self.send("GET", path, None)?;
        let mut start = self.receive_start(length)?;
        start.truncate(length);
        Ok(start)
    }

    /// Sends a `PUT` whose body is any bytes.
    pub fn put_bytes(&mut self, path: &str, body: &[u8]) -> Result<Value, Error> {
        self.request_bytes("PUT", path, body)
    }

    /// A `POST` of raw bytes.
    pub fn post_bytes(&mut self, path: &str, body: &[u8]) -> Result<Value, Error> {
        self.request_bytes("POST", path, body)
    }

    fn request_bytes(&mut self, method: &str, path: &str, body: &[u8]) -> Result<Value, Error> {
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/octet-stream\r\n\
             Content-Length: {}\r\n\r\n",
            body.len()
        );
        self.write(head.as_bytes())?;
        self.write(body)?;
        self.receive()
    }

    /// Sends a `POST`.
    pub fn post(&mut self, path: &str, body: &Value) -> Result<Value, Error> {
        self.request("POST", path, Some(body))
    }

    /// Sends a `PUT`.
    pub fn put(&mut self, path: &str, body: &Value) -> Result<Value, Error> {
        self.request("PUT", path, Some(body))
    }

    /// Sends a `PATCH`.
    pub fn patch(&mut self, path: &str, body: &Value) -> Result<Value, Error> {
        self.request("PATCH", path, Some(body))
    }

    /// Sends a `DELETE`.
    pub fn delete(&mut self, path: &str) -> Result<Value, Error> {
        self.request("DELETE", path, None)
    }

    /// Sends any request and waits for its reply.
    pub fn request(
        &mut self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, Error> {
        self.send(method, path, body)?;
        self.receive()
    }

    /// Sends a request in one write, and leaves its reply to [`receive`](Self::receive).
    pub fn send(&mut self, method: &str, path: &str, body: Option<&Value>) -> Result<(), Error> {
        let request = match body.map(Value::to_string) {
            None => format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"),
            Some(body) => format!(
                "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
                 Content-Length: {}\r\n\r\n{body}",
                body.len()
            ),
        };
        self.write(request.as_bytes())
    }

    /// Sends a `POST` in its streaming form, which takes over the connection.
    pub fn stream(mut self, path: &str, body: &Value) -> Result<Stream, Error> {
        let body = body.to_string();
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n\
             Upgrade: coppice-stream\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.write(request.as_bytes())?;
        let response = self.reader.read(&mut self.stream).map_err(|e| self.broken(e))?;
        if response.status != 101 {
            return Err(Error::api(response.status, &response.body));
        }
        let Self { socket, stream, reader } = self;
        Stream::new(socket.clone(), stream, reader.into_rest())
            .map_err(|cause| Error::Transport { socket, cause })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        match self.stream.write_all(bytes) {
            Ok(()) => Ok(()),
            // A server that refuses a request by its head says why, then hangs up.
            Err(cause)
                if matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
            {
                match self.receive_bytes() {
                    Err(refusal @ Error::Api { .. }) => Err(refusal),
                    _ => Err(self.broken(cause)),
                }
            }
            Err(cause) => Err(self.broken(cause)),
        }
    }

    /// Waits for the reply to the oldest request that has had none.
    pub fn receive(&mut self) -> Result<Value, Error> {
        let body = self.receive_bytes()?;
        if body.is_empty() {
            return Ok(Value::Null);
        }
        serde_json::from_slice(&body).map_err(|error| self.broken(error.into()))
    }

    fn receive_bytes(&mut self) -> Result<Vec<u8>, Error> {
        self.receive_start(usize::MAX)
    }

    fn receive_start(&mut self, enough: usize) -> Result<Vec<u8>, Error> {
        let response = self.reader.read_start(&mut self.stream, enough);
        let response = response.map_err(|e| self.broken(e))?;
        let status = response.status;
        if (200..300).contains(&status) {
            return Ok(response.body);
        }
        Err(Error::api(status, &response.body))
    }

    pub(crate) fn broken(&self, cause: io::Error) -> Error {
        let cause = match cause.kind() {
            ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
            _ => cause,
        };
        Error::Transport { socket: self.socket.clone(), cause }
    }
}

/// Connects to a Unix socket, even one whose path is too long for a socket's address.
pub fn connect(socket: &Path) -> io::Result<UnixStream> {
    if socket.as_os_str().len() <= MAX_SOCKET_PATH {
        return UnixStream::connect(socket);
    }
    let file = rustix::fs::open(socket, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Percent-encodes text so that it is exactly one segment of a path.
pub fn segment(text: &str) -> String {
    let mut encoded = String::with_capacity(text.len());
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            encoded.push_str(&format!("%{byte:02X}"));
        }
    }
    encoded
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_segment_cannot_break_out_of_its_path() {
        assert_eq!(segment("web-1.a_b"), "web-1.a_b");
        assert_eq!(segment("a/b c?%\r\né"), "a%2Fb%20c%3F%25%0D%0A%C3%A9");
    }

    #[test]
    fn a_socket_with_a_very_long_path_is_reached_and_its_errors_are_decoded() {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join("s")).unwrap();
        let long = folder.path().join("x".repeat(200));
        fs::rename(folder.path().join("s"), &long).unwrap();

        let mut client = Client::connect(long).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let body = r#"{"fault_message":"no such sandbox","code":"not_found"}"#;
        write!(server, "HTTP/1.1 404 \r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        write!(server, "HTTP/1.1 204 \r\n\r\n").unwrap();

        let error = client.get("/").unwrap_err();
        assert_eq!(error.code(), Some("not_found"));
        assert_eq!(error.to_string(), "no such sandbox");
        assert_eq!(client.get("/").unwrap(), Value::Null);
    }
}
