//! Requests and replies on one kept-alive connection.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::time::Duration;

use coppice_api::frames::PROTOCOL;
use coppice_api::routes::{Bytes, Target};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use socket2::Socket;

use crate::endpoint::Endpoint;
use crate::error::Error;
use crate::response::ResponseReader;
use crate::stream::Stream;

/// A connection to a monitor. It is of no further use after an [`Error::Transport`].
/// A gateway closes connections that idle, and the next request then makes a new one.
///
/// The methods that take a [`Target`] are typed. Those that take a path are for Firecracker's routes
/// and for tests: there, a reply with no body is [`Value::Null`].
#[derive(Debug)]
pub struct Client {
    endpoint: Endpoint,
    stream: Socket,
    reader: ResponseReader,
    /// How many requests have had no reply.
    unanswered: usize,
    /// It has a [`Canceller`], which could not hang up a new connection.
    is_cancellable: bool,
}

/// Hangs up a [`Client`] from another thread, which cancels its call.
#[derive(Debug)]
pub struct Canceller(Socket);

impl Canceller {
    /// Whoever waits for a reply gets an [`Error::Transport`].
    pub fn cancel(&self) {
        // It fails only if the connection is closed already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Client {
    /// Connects, with no limit on how long a reply may take.
    pub fn connect(endpoint: impl Into<Endpoint>) -> Result<Self, Error> {
        let endpoint = endpoint.into();
        let reader = ResponseReader::default();
        match endpoint.connect() {
            Ok(stream) => {
                Ok(Self { endpoint, stream, reader, unanswered: 0, is_cancellable: false })
            }
            Err(cause) => Err(Error::Connect { endpoint, cause }),
        }
    }

    /// What this client connected to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Whether the other end has hung up.
    pub fn is_closed(&self) -> bool {
        poll(&mut [PollFd::new(&self.stream, PollFlags::RDHUP)], Some(&Timespec::default()))
            == Ok(1)
    }

    /// Limits each wait to read or write.
    pub fn set_timeout(&self, limit: Option<Duration>) -> Result<(), Error> {
        let set = self.stream.set_read_timeout(limit);
        set.and_then(|()| self.stream.set_write_timeout(limit)).map_err(|e| self.broken(e))
    }

    /// A way to hang up. The connection stays open for as long as that is kept.
    pub fn canceller(&mut self) -> Result<Canceller, Error> {
        self.reconnect_if_dropped()?;
        self.is_cancellable = true;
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

    /// As [`call`](Self::call), for a reply of any bytes.
    pub fn call_for_bytes<Q: Serialize>(
        &mut self,
        target: Target<Q, Bytes>,
        request: &Q,
    ) -> Result<Vec<u8>, Error> {
        let body = self.encode(&target, request)?;
        self.send(target.method, &target.path, Some(&body))?;
        self.receive_bytes()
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
            "{}Content-Type: application/octet-stream\r\nContent-Length: {}\r\n\r\n",
            self.endpoint.head(method, path),
            body.len()
        );
        self.begin_request(&head)?;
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
        let head = self.endpoint.head(method, path);
        let request = match body.map(Value::to_string) {
            None => format!("{head}\r\n"),
            Some(body) => format!(
                "{head}Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            ),
        };
        self.begin_request(&request)
    }

    /// Sends a `POST` in its streaming form, which takes over the connection.
    pub fn stream(mut self, path: &str, body: &Value) -> Result<Stream, Error> {
        let body = body.to_string();
        let request = format!(
            "{}Connection: Upgrade\r\nUpgrade: {PROTOCOL}\r\nContent-Length: {}\r\n\r\n{body}",
            self.endpoint.head("POST", path),
            body.len()
        );
        self.begin_request(&request)?;
        let response = self.reader.read(&mut self.stream).map_err(|e| self.broken(e))?;
        if response.status != 101 {
            return Err(Error::api(response.status, &response.body));
        }
        let Self { endpoint, stream, reader, .. } = self;
        Stream::new(endpoint.clone(), stream, reader.into_rest())
            .map_err(|cause| Error::Transport { endpoint, cause })
    }

    fn begin_request(&mut self, start: &str) -> Result<(), Error> {
        self.reconnect_if_dropped()?;
        self.unanswered += 1;
        self.write(start.as_bytes())
    }

    fn reconnect_if_dropped(&mut self) -> Result<(), Error> {
        let is_gateway = self.endpoint.socket().is_none();
        if is_gateway && self.unanswered == 0 && !self.is_cancellable && self.is_closed() {
            let limit = self.stream.read_timeout().map_err(|e| self.broken(e))?;
            *self = Self::connect(&self.endpoint)?;
            self.set_timeout(limit)?;
        }
        Ok(())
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
        self.unanswered = self.unanswered.saturating_sub(1);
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
        Error::Transport { endpoint: self.endpoint.clone(), cause }
    }
}

/// The monitor passes over a path's empty segments.
fn check_names(path: &str) -> Result<(), Error> {
    let segments: Vec<_> = path.split(['/', '?']).skip(1).collect();
    match segments.windows(2).find(|pair| pair[1].is_empty()).map(|pair| pair[0]) {
        Some("sandboxes") => Err(Error::EmptyName("sandbox")),
        Some("snapshots") => Err(Error::EmptyName("snapshot")),
        Some("processes") => Err(Error::EmptyName("process")),
        Some("tools") => Err(Error::EmptyName("tool")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Read;
    use std::net::TcpListener;
    use std::os::unix::net::UnixListener;
    use std::thread;

    use super::*;
    use crate::Gateway;

    #[test]
    fn a_connection_that_a_gateway_has_closed_is_made_anew_unless_it_was_cancelled() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mut client = Client::connect(Gateway::new(&url, "key").unwrap()).unwrap();
        drop(listener.accept().unwrap());
        while !client.is_closed() {
            thread::yield_now();
        }

        client.send("GET", "/", None).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        server.read_exact(&mut [0; 3]).unwrap();
        write!(server, "HTTP/1.1 204 \r\n\r\n").unwrap();
        assert_eq!(client.receive().unwrap(), Value::Null);

        client.canceller().unwrap().cancel();
        assert!(matches!(client.get("/"), Err(Error::Transport { .. })));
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
