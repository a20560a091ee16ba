//! One of the two throwaway sandboxes, and what it is asked.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coppice_api::{Error, ErrorKind, Result};
use coppice_protocol::{Selection, files_command};

use super::listing::{Listing, Source, fields};
use crate::handle::{Sandbox, Stream, judge, senseless};
use crate::sandbox::Call;

/// Both sides need a VM at once, and under a small cap one could wait for the other for ever.
const WAIT_FOR_VM: Duration = Duration::from_secs(60);
const LONGEST_COMPLAINT: usize = 1000;

/// It is in no catalog, and is deleted when this is dropped.
pub struct Side {
    /// What the user calls its snapshot.
    pub name: String,
    pub sandbox: Sandbox,
}

/// A `files list` that is under way.
pub struct Lister {
    name: String,
    stream: Stream,
    complaint: Vec<u8>,
    is_missing: bool,
}

impl Side {
    pub(super) fn resolve(&self, path: &str) -> Result<PathBuf> {
        if path.starts_with('/') { Ok(path.into()) } else { self.sandbox.resolve(path.into()) }
    }

    pub(super) fn list(&self, root: &Path) -> Result<Listing<Lister>> {
        let stream = self.sandbox.stream(call("list", root, &[]))?;
        let name = self.name.clone();
        Listing::new(Lister { name, stream, complaint: Vec::new(), is_missing: false })
    }

    /// Whether each of these changes is selected.
    pub(super) fn select(
        &self,
        root: &Path,
        selection: &Selection,
        records: Vec<Vec<u8>>,
    ) -> Result<Vec<bool>> {
        let call = call("select", root, &selection.to_words());
        let verdicts = self.ask(Call { stdin: Some(records.concat()), ..call })?;
        let is_whole = verdicts.len() == records.len();
        is_whole.then(|| verdicts.iter().map(|&it| it == b'1').collect()).ok_or_else(senseless)
    }

    /// The hash of each of these files.
    pub(super) fn hash(&self, root: &Path, paths: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let stdin = paths.iter().flat_map(|path| path.iter().chain(b"\0")).copied().collect();
        let answer = self.ask(Call { stdin: Some(stdin), ..call("hash", root, &[]) })?;
        let mut records = answer.split(|&byte| byte == 0);
        let next = |_| fields(records.next().unwrap_or_default()).map(|[hash, _]| hash.into());
        paths.iter().map(next).collect()
    }

    /// With no `stdin`, its input stays open.
    pub(super) fn start(&self, verb: &str, root: &Path, stdin: Option<Vec<u8>>) -> Result<Stream> {
        self.sandbox.stream(Call { interactive: stdin.is_none(), stdin, ..call(verb, root, &[]) })
    }

    fn ask(&self, call: Call) -> Result<Vec<u8>> {
        self.sandbox.ask_init(&call).map_err(|error| blame(&self.name, error))
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        self.sandbox.inner.delete();
    }
}

/// As root, since the image's own user may not see every file.
fn call(verb: &str, root: &Path, more: &[String]) -> Call {
    let mut words = vec![verb.as_bytes(), root.as_os_str().as_bytes()];
    // These two have `/` by default, and an init of the first release takes no other.
    if root == Path::new("/") && ["list", "hash"].contains(&verb) {
        words.pop();
    }
    words.extend(more.iter().map(String::as_bytes));
    Call { wait_limit: Some(WAIT_FOR_VM), ..Call::argv(files_command(&words)).apart() }
}

fn blame(name: &str, error: Error) -> Error {
    error.context(format_args!("cannot read the files of {name}"))
}

impl Source for Lister {
    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        if let Some(chunk) = self.stream.read() {
            let room = LONGEST_COMPLAINT - self.complaint.len();
            self.complaint.extend(chunk.stderr.iter().take(room));
            return Ok(Some(chunk.stdout));
        }
        let outcome = self.stream.finish().map_err(|error| blame(&self.name, error))?;
        match judge(&outcome, &self.complaint) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.is_missing = true,
            judged => judged.map_err(|error| blame(&self.name, error))?,
        }
        Ok(None)
    }
}

impl Listing<Lister> {
    /// After its end: whether its root does not exist.
    pub fn is_missing(&self) -> bool {
        self.source.is_missing
    }
}
