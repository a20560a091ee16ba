//! The `files` routes, whose bodies are of any size and never held in memory.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use coppice_vmm::{GuestPath, Upload};

use super::body::Body;
use super::http::{Extras, Reader};
use super::server::{has_closed, hung_up};
use super::{Api, Request, Response, Result, bad, fault};

/// A reply up to this long has a `Content-Length`, and an error in its course has a status.
const SHORT: usize = 1 << 20;
/// How much of a refused body is read, so that a client that sends before it listens hears why.
const COURTESY: u64 = 32 << 20;

struct Query {
    path: PathBuf,
    user: Option<String>,
    archive: bool,
    mode: Option<u32>,
}

impl Query {
    fn place(&self) -> GuestPath<'_> {
        let mut place = GuestPath::from(&*self.path);
        place.user = self.user.as_deref();
        place
    }
}

/// The sandbox, if the request is for one of these routes.
pub fn sandbox_of(request: &Request) -> Option<&str> {
    let [v1, sandboxes, id, files] = request.path.as_slice() else { return None };
    let ours = [v1, sandboxes, files] == ["v1", "sandboxes", "files"];
    (ours && matches!(request.method.as_str(), "GET" | "PUT")).then_some(id)
}

impl Api {
    /// Returns whether the connection can take another request.
    pub(super) fn files(
        &self,
        id: &str,
        (request, extras): (&Request, &Extras),
        reader: &mut Reader,
        mut socket: &UnixStream,
    ) -> io::Result<bool> {
        let target = self.tenant.sandbox(id).and_then(|found| Ok((found, query(&extras.query)?)));
        let (probed, mut keep_alive) = (Cell::new(false), request.keep_alive);
        let response = if request.method == "PUT" {
            let mut body = Body::new(reader, socket, extras);
            let done = target.and_then(|(sandbox, query)| {
                let file =
                    Upload::File { mode: query.mode, len: extras.unread.and_then(Into::into) };
                let upload = if query.archive { Upload::Archive } else { file };
                sandbox.upload(query.place(), upload, &mut body, &|| hung_up(socket, &probed))
            });
            if body.is_on_its_way() {
                let _ = io::copy(&mut body.by_ref().take(COURTESY), &mut io::sink());
            }
            keep_alive &= body.is_read();
            done.map(|()| Response::empty())
        } else {
            let mut reply =
                Reply { socket, keep_alive, held: Vec::new(), begun: &Cell::new(false) };
            let begun = reply.begun;
            let gone = || if begun.get() { has_closed(socket) } else { hung_up(socket, &probed) };
            let done = target.and_then(|(sandbox, query)| match query.mode {
                Some(_) => Err(bad("a mode goes only with PUT")),
                None => sandbox.download(query.place(), query.archive, &mut reply, &gone),
            });
            match done {
                Ok(()) if begun.get() => {
                    return socket.write_all(b"0\r\n\r\n").map(|()| keep_alive);
                }
                // The missing last chunk tells the client.
                Err(_) if begun.get() => return Ok(false),
                done => done.map(|()| Response::bytes(reply.held)),
            }
        };
        let response = response.unwrap_or_else(|error| fault(&error, true));
        socket.write_all(&response.encode(keep_alive)).map(|()| keep_alive)
    }
}

fn query(text: &str) -> Result<Query> {
    let mut query = Query { path: PathBuf::new(), user: None, archive: false, mode: None };
    for pair in text.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let value = value.replace('+', " ");
        let value = percent_encoding::percent_decode_str(&value);
        if name == "path" {
            query.path = OsString::from_vec(value.collect()).into();
            continue;
        }
        let value = value
            .decode_utf8()
            .map_err(|_| bad(format_args!("the query's {name:?} is not UTF-8")))?;
        match (name, &*value) {
            ("user", _) => query.user = Some(value.into()),
            ("format", "raw" | "tar") => query.archive = value == "tar",
            ("format", _) => return Err(bad(format_args!("format is raw or tar, not {value:?}"))),
            ("mode", _) => {
                let mode = u32::from_str_radix(&value, 8).ok().filter(|&mode| mode <= 0o7777);
                let wrong = || bad(format_args!("mode is octal, such as 755, not {value:?}"));
                query.mode = Some(mode.ok_or_else(wrong)?);
            }
            _ => return Err(bad(format_args!("the query has an unknown field {name:?}"))),
        }
    }
    match query {
        Query { archive: true, mode: Some(_), .. } => Err(bad("an archive has its own modes")),
        _ if query.path.as_os_str().is_empty() => Err(bad("the query needs a path")),
        _ => Ok(query),
    }
}

/// A reply's body, which is sent in chunks once it is no longer short.
struct Reply<'a> {
    socket: &'a UnixStream,
    keep_alive: bool,
    held: Vec<u8>,
    begun: &'a Cell<bool>,
}

impl Write for Reply<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend_from_slice(bytes);
        if self.begun.get() || self.held.len() > SHORT {
            if !self.begun.replace(true) {
                self.socket.write_all(&Response::chunked_head(self.keep_alive))?;
            }
            let size = format!("{:x}\r\n", self.held.len());
            self.socket.write_all(&[size.as_bytes(), &self.held, b"\r\n"].concat())?;
            self.held.clear();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
