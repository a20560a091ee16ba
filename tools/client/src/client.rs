//! Requests and replies on one kept-alive connection.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_api::frames::PROTOCOL;
use coppice_api::routes::{Bytes, Target};
use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::Error;
use crate::response::ResponseReader;
use crate::stream::Stream;

/// The longest path that fits in a socket's address.
const MAX_SOCKET_PATH: usize = 107;

/// A connection to a control socket. It is of no further use after an [`Error::Transport`].
///
/// The methods that take a [`Target`] are typed. Those that take a path are for Firecracker's routes
/// and for tests: there, a reply with no body is [`Value::Null`].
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

    /// Sends a request of JSON, or with `&()` of nothing, and waits for its reply.
    pub fn call<Q: Serialize, R: DeserializeOwned>(
        &mut self,
        target: Target<Q, R>,
        request: &Q,
    ) -> Result<R, Error> {
        let body = self.encode(&target, request)?;
        self.send(target.method, &target.path, Some(&body).filter(|body| !body.is_null()))?;
        self.receive_as()
    }

    /// The same for a request of any bytes.
    pub fn upload<R: DeserializeOwned>(
        &mut self,
        target: Target<Bytes, R>,
        body: &[u8],
    ) -> Result<R, Error> {
        check_names(&target.path)?;
        self.send_bytes(target.method, &target.path, body)?;
        self.receive_as()
    }

    /// The same for a reply of any bytes, of which it takes the first `most`. If there are more, the
    /// connection is of no further use.
    pub fn download(&mut self, target: Target<(), Bytes>, most: usize) -> Result<Vec<u8>, Error> {
        check_names(&target.path)?;
        self.send(target.method, &target.path, None)?;
        let mut start = self.receive_start(most)?;
        start.truncate(most);
        Ok(start)
    }

    /// Sends a request in its streaming form, which takes over the connection.
    pub fn open<Q: Serialize, R>(self, target: Target<Q, R>, request: &Q) -> Result<Stream, Error> {
        let body = self.encode(&target, request)?;
        self.stream(&target.path, &body)
    }

    fn encode<Q: Serialize, R>(&self, target: &Target<Q, R>, request: &Q) -> Result<Value, Error> {
        check_names(&target.path)?;
        serde_json::to_value(request).map_err(|error| self.broken(error.into()))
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

    /// Sends a `PUT` whose body is any bytes.
    pub fn put_bytes(&mut self, path: &str, body: &[u8]) -> Result<Value, Error> {
        self.send_bytes("PUT", path, body)?;
        self.receive()
    }

    /// A `POST` of raw bytes.
    pub fn post_bytes(&mut self, path: &str, body: &[u8]) -> Result<Value, Error> {
        self.send_bytes("POST", path, body)?;
        self.receive()
    }

    fn send_bytes(&mut self, method: &str, path: &str, body: &[u8]) -> Result<(), Error> {
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/octet-stream\r\n\
             Content-Length: {}\r\n\r\n",
            body.len()
        );
        self.write(head.as_bytes())?;
        self.write(body)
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
             Upgrade: {PROTOCOL}\r\nContent-Length: {}\r\n\r\n{body}",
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
        self.receive_as()
    }

    fn receive_as<R: DeserializeOwned>(&mut self) -> Result<R, Error> {
        let body = self.receive_bytes()?;
        let text: &[u8] = if body.is_empty() { b"null" } else { &body };
        serde_json::from_slice(text).map_err(|error| self.broken(error.into()))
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

    fn broken(&self, cause: io::Error) -> Error {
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

/// The monitor passes over a path's empty segments.
fn check_names(path: &str) -> Result<(), Error> {
    let segments: Vec<_> = path.split(['/', '?']).skip(1).collect();
    match segments.windows(2).find(|pair| pair[1].is_empty()).map(|pair| pair[0]) {
        Some("sandboxes") => Err(Error::EmptyName("sandbox")),
        Some("snapshots") => Err(Error::EmptyName("snapshot")),
        Some("tools") => Err(Error::EmptyName("tool")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::net::UnixListener;

    use super::*;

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
