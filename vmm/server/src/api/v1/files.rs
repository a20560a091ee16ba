//! The `files` routes, whose bodies are of any size and never held in memory.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use coppice_api::{FileQuery, Result, bad_request};
use coppice_vmm::{GuestPath, Upload};

use super::{Exchange, V1};
use crate::hangups::{HalfClose, Watch};
use crate::http::{Body, Response};

/// A reply up to this long has a `Content-Length`, and an error in its course has a status.
const SHORT: usize = 1 << 20;
/// How much of a refused body is read, so that a client that sends before it listens hears why.
const COURTESY: u64 = 32 << 20;

/// A download, which is sent in chunks once it is no longer short.
struct Download<'a> {
    socket: &'a UnixStream,
    watch: &'a Watch<'a>,
    keep_alive: bool,
    held: Vec<u8>,
    begun: bool,
}

impl V1 {
    pub(super) fn write_file(&self, id: &str, exchange: &mut Exchange<'_>) -> Result<()> {
        let Exchange { extras, socket, .. } = *exchange;
        let mut body = Body::new(exchange.reader, &**socket, extras);
        let done = self.tenant.sandbox(id).and_then(|sandbox| {
            let query: FileQuery = extras.query.parse()?;
            let file = Upload::File { mode: query.mode, len: extras.unread.and_then(Into::into) };
            let upload = if query.archive { Upload::Archive } else { file };
            let watch = self.hangups.watch(socket, HalfClose::Probe)?;
            sandbox.with_cancel(&watch.cancel).upload(guest_path(&query), upload, &mut body)
        });
        if body.is_on_its_way() {
            let _ = io::copy(&mut body.by_ref().take(COURTESY), &mut io::sink());
        }
        exchange.keep_alive &= body.is_read();
        done
    }

    /// The reply, unless it has been sent in chunks.
    pub(super) fn read_file(
        &self,
        id: &str,
        exchange: &mut Exchange<'_>,
    ) -> Result<Option<Response>> {
        let Exchange { extras, socket, keep_alive, .. } = *exchange;
        let sandbox = self.tenant.sandbox(id)?;
        let query: FileQuery = extras.query.parse()?;
        if query.mode.is_some() {
            return Err(bad_request("a mode goes only with PUT"));
        }
        let watch = &self.hangups.watch(socket, HalfClose::Probe)?;
        let mut out = Download { socket, watch, keep_alive, held: Vec::new(), begun: false };
        let sandbox = sandbox.with_cancel(&watch.cancel);
        let done = sandbox.download(guest_path(&query), query.archive, &mut out);
        if !out.begun {
            return done.map(|()| Some(Response::bytes(out.held)));
        }
        // After a failure, the missing last chunk tells the client.
        exchange.keep_alive &= done.is_ok() && out.socket.write_all(b"0\r\n\r\n").is_ok();
        Ok(None)
    }
}

fn guest_path(query: &FileQuery) -> GuestPath<'_> {
    let mut path = GuestPath::from(&*query.path);
    path.user = query.user.as_deref();
    path
}

impl Write for Download<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend_from_slice(bytes);
        if self.begun || self.held.len() > SHORT {
            if !std::mem::replace(&mut self.begun, true) {
                self.watch.stop_probing();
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
