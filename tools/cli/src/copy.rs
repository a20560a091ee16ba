//! `cp`. Init's own program packs or unpacks an archive at the sandbox's end.

use std::ffi::OsStr;
use std::io::{self, Cursor, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, bail, ensure};
use coppice_api::{ExecRequest, routes};
use coppice_archive::{Destination, Trust, pack, unpack};
use coppice_client::{Event, Stream};
use coppice_protocol::files_command;
use serde_json::json;

use crate::monitor;
use crate::output::{Output, with_progress};

const LONGEST_COMPLAINT: usize = 8 << 10;

pub fn run(out: Output, source: &Path, destination: &Path) -> Result<()> {
    with_progress("copying", || match (remote(source), remote(destination)) {
        (Some((id, path)), None) => {
            let name = remote_name(path);
            let destination = Destination::like_cp(destination, name.as_os_str(), Trust::Foreign)?;
            let mut archive = Helper::start(id, "pack", &[path])?;
            let unpacked = unpack(&mut archive, destination);
            archive.failure.take().map_or(unpacked, Err)?;
            archive.finish()
        }
        (None, Some(to)) => send(&name(source), to, |input| pack(source, input)),
        (Some((id, path)), Some(to)) => {
            let mut archive = Helper::start(id, "pack", &[path])?;
            send(&remote_name(path), to, |input| {
                let copied = io::copy(&mut archive, input);
                archive.failure.take().map_or(copied.map(drop).map_err(Into::into), Err)
            })
        }
        (None, None) => bail!("neither path is in a sandbox: write one as SANDBOX:PATH"),
    })?;
    let [source, destination] = [source, destination].map(Path::to_string_lossy);
    out.quiet_result(&json!({"source": source, "destination": destination}))
}

/// A sandbox and a path in it. A local path with a colon starts with `./` or `/`.
fn remote(place: &Path) -> Option<(&str, &Path)> {
    let bytes = place.as_os_str().as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let id = str::from_utf8(&bytes[..colon]).ok()?;
    let path = match &bytes[colon + 1..] {
        [] => Path::new("."),
        path => Path::new(OsStr::from_bytes(path)),
    };
    (!id.is_empty() && !id.contains('/')).then_some((id, path))
}

/// Only the guest knows what its user's home is called, and it does not get to choose a name here.
fn remote_name(source: &Path) -> PathBuf {
    match name(source) {
        name if source == Path::new("~") && name == source => "home".into(),
        name => name,
    }
}

/// What a copy is called in a folder. As with `cp`, `FOLDER/.` stands for what it holds.
fn name(source: &Path) -> PathBuf {
    let contents = source.as_os_str().as_encoded_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !contents).unwrap_or(".".as_ref()).into()
}

fn send(
    name: &Path,
    (id, path): (&str, &Path),
    write: impl FnOnce(&mut dyn io::Write) -> Result<()> + Send,
) -> Result<()> {
    let helper = Helper::start(id, "copy", &[path, name])?;
    let input = helper.call.input();
    thread::scope(|scope| {
        let writer = scope.spawn(move || {
            let mut gate = Gate { input: input.clone(), refused: false };
            let written = write(&mut gate);
            let _ = if written.is_ok() { input.close() } else { input.abort() };
            // If the sandbox stopped listening, it has the better account of why.
            if gate.refused { Ok(()) } else { written }
        });
        let finished = helper.finish();
        writer.join().unwrap_or(Ok(())).and(finished)
    })
}

/// Notes whether a write failed.
struct Gate {
    input: coppice_client::Input,
    refused: bool,
}

impl io::Write for Gate {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.input.write(bytes).inspect_err(|_| self.refused = true)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One of init's `files` commands. Reading it gives its stdout, and fails if it does.
struct Helper {
    call: Stream,
    unread: Cursor<Vec<u8>>,
    complaint: Vec<u8>,
    ended: bool,
    failure: Option<anyhow::Error>,
}

impl Helper {
    fn start(id: &str, verb: &str, paths: &[&Path]) -> Result<Self> {
        let mut words = vec![verb.as_bytes()];
        words.extend(paths.iter().map(|path| path.as_os_str().as_bytes()));
        let argv = files_command(&words);
        let request =
            ExecRequest { argv: Some(argv), interactive: Some(true), ..Default::default() };
        let call = monitor::connect()?.open(routes::EXEC.at([id]), &request)?;
        Ok(Self { call, unread: Cursor::default(), complaint: vec![], ended: false, failure: None })
    }

    fn finish(mut self) -> Result<()> {
        while !self.ended {
            self.advance()?;
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        match self.call.receive()? {
            Event::Stdout(bytes) => self.unread = Cursor::new(bytes),
            Event::Stderr(bytes) => {
                self.complaint.extend(bytes.iter().take(LONGEST_COMPLAINT - self.complaint.len()));
            }
            Event::End(reply) => {
                self.ended = true;
                let complaint = String::from_utf8_lossy(&self.complaint);
                let why = complaint.trim().trim_start_matches("coppice-init: ");
                let why = reply.guest_failure.as_deref().unwrap_or(why);
                let code = reply.exit_code;
                ensure!(code == 0 || !why.is_empty(), "the copy ended early, with status {code}");
                ensure!(code == 0, "in the sandbox: {why}");
            }
        }
        Ok(())
    }
}

impl Read for Helper {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.unread.read(buffer)?;
            if len > 0 || self.ended {
                return Ok(len);
            }
            if let Err(failure) = self.advance() {
                self.ended = true;
                self.failure = Some(failure);
                return Err(io::Error::other("the sandbox stopped sending"));
            }
        }
    }
}
