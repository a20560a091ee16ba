//! The routes to a guest's files. Contents and patches are of any size, and never held in memory.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use coppice_api::{Diff, DiffRequest, FileInfo, FileQuery, Files, PathQuery, Result, bad_request};
use coppice_vmm::{CancelToken, Comparison, GuestPath, Sandbox, Selection, Upload};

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
            let selection = query.selection();
            let upload = if query.archive { Upload::Archive(&selection) } else { file };
            let watch = self.hangups.watch(socket, HalfClose::Probe)?;
            let path = guest_path(&query.path, &query.user);
            sandbox.with_cancel(&watch.cancel).upload(path, upload, &mut body)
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
        let sandbox = self.tenant.sandbox(id)?;
        let query: FileQuery = exchange.extras.query.parse()?;
        if query.mode.is_some() || query.mirror {
            return Err(bad_request("a mode or a mirror goes only with PUT"));
        }
        let path = guest_path(&query.path, &query.user);
        let archive = query.archive.then(|| query.selection());
        self.send(exchange, |cancel, out| {
            sandbox.with_cancel(cancel).download(path, archive.as_ref(), out)
        })
    }

    pub(super) fn diff(&self, exchange: &Exchange<'_>) -> Result<Diff> {
        let request = exchange.request.json()?;
        let watch = self.hangups.watch(exchange.socket, HalfClose::Probe)?;
        Ok(Diff { changes: self.compare(request, &watch.cancel)?.changes() })
    }

    /// The reply, unless it has been sent in chunks.
    pub(super) fn patch(&self, exchange: &mut Exchange<'_>) -> Result<Option<Response>> {
        let mut request: DiffRequest = exchange.request.json()?;
        request.gitignore.get_or_insert(true);
        // Git refuses a patch that reaches into one.
        request.exclude.get_or_insert_default().push(".git".into());
        self.send(exchange, |cancel, out| self.compare(request, cancel)?.write_patch(out))
    }

    fn compare(&self, request: DiffRequest, cancel: &CancelToken) -> Result<Comparison> {
        let DiffRequest { from, to, path, exclude, gitignore } = request;
        let exclude = exclude.unwrap_or_default();
        let selection = Selection { exclude, gitignore: gitignore == Some(true), mirror: false };
        let path = path.as_deref().unwrap_or("/");
        self.tenant.with_cancel(cancel).compare(from.as_deref(), &to, path, &selection)
    }

    fn send(
        &self,
        exchange: &mut Exchange<'_>,
        write: impl FnOnce(&CancelToken, &mut dyn Write) -> Result<()>,
    ) -> Result<Option<Response>> {
        let Exchange { socket, keep_alive, .. } = *exchange;
        let watch = &self.hangups.watch(socket, HalfClose::Probe)?;
        let mut out = Download { socket, watch, keep_alive, held: Vec::new(), begun: false };
        let done = write(&watch.cancel, &mut out);
        if !out.begun {
            return done.map(|()| Some(Response::bytes(out.held)));
        }
        // After a failure, the missing last chunk tells the client.
        exchange.keep_alive &= done.is_ok() && out.socket.write_all(b"0\r\n\r\n").is_ok();
        Ok(None)
    }
}

pub fn list(sandbox: &Sandbox, query: &PathQuery) -> Result<Files> {
    Ok(Files { files: sandbox.list_files(to_describe(query)?)? })
}

pub fn stat(sandbox: &Sandbox, query: &PathQuery) -> Result<FileInfo> {
    sandbox.stat_file(to_describe(query)?)
}

pub fn remove(sandbox: &Sandbox, query: &PathQuery) -> Result<()> {
    let path = guest_path(&query.path, &query.user);
    if query.recursive { sandbox.remove_all(path) } else { sandbox.remove_file(path) }
}

fn to_describe(query: &PathQuery) -> Result<GuestPath<'_>> {
    if query.recursive {
        return Err(bad_request("recursive goes only with DELETE"));
    }
    Ok(guest_path(&query.path, &query.user))
}

fn guest_path<'a>(path: &'a Path, user: &'a Option<String>) -> GuestPath<'a> {
    let mut path = GuestPath::from(path);
    path.user = user.as_deref();
    path
}

impl Write for Download<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend_from_slice(bytes);
        // An empty chunk would be the last.
        if !bytes.is_empty() && (self.begun || self.held.len() > SHORT) {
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
