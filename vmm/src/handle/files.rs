//! Files in and out. Init's own program does the work, as a streaming call.

use std::ffi::OsString;
use std::io::ErrorKind::Interrupted;
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use coppice_api::{Error, ErrorKind, FileInfo, Result};
use coppice_protocol::{FileEntry, MAX_ENTRIES, NO_SUCH_FILE, Selection, files_command, unpack};
use coppice_vm::init_too_old;

use super::Sandbox;
use super::stream::Stream;
use crate::sandbox::{Call, Outcome};

const LONGEST_COMPLAINT: usize = 8 << 10;
const LONGEST_LISTING: usize = 32 << 20;
const LONGEST_PATH: usize = 4096;
/// How init answers a command that it does not know.
const UNKNOWN_COMMAND: &str = "not PID 1";

/// What goes into a sandbox.
#[derive(Clone, Copy, Debug)]
pub enum Upload<'a> {
    /// One file's contents, which are written once they are whole.
    File {
        /// By default that of the file that it replaces, or else 644.
        mode: Option<u32>,
        /// How many bytes there will be, if that is known.
        len: Option<u64>,
    },
    /// A tar archive, to unpack in a folder.
    Archive(&'a Selection),
}

/// A place in a guest's files.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GuestPath<'a> {
    /// It may be relative to where a call starts, or begin with `~` for the user's home.
    pub path: &'a Path,
    /// Who reads or writes it, as [`Call::user`].
    pub user: Option<&'a str>,
}

impl<'a> From<&'a str> for GuestPath<'a> {
    fn from(path: &'a str) -> Self {
        Path::new(path).into()
    }
}

impl<'a> From<&'a Path> for GuestPath<'a> {
    fn from(path: &'a Path) -> Self {
        Self { path, user: None }
    }
}

impl GuestPath<'_> {
    pub(crate) fn call(self, action: &str, more: &[String]) -> Call {
        let mut words = vec![action.as_bytes(), self.path.as_os_str().as_bytes()];
        words.extend(more.iter().map(|word| word.as_bytes()));
        let argv = files_command(&words);
        Call { user: self.user.map(Into::into), trusted: false, ..Call::argv(argv) }
    }
}

impl Sandbox {
    /// Copies a file out, or with an `archive` any file or folder as a tar stream.
    pub fn download(
        &self,
        path: GuestPath<'_>,
        archive: Option<&Selection>,
        out: &mut dyn Write,
    ) -> Result<()> {
        let call = match archive {
            Some(selection) => path.call("pack", &selection.to_words()),
            None => path.call("read", &[]),
        };
        conclude(&self.stream(call)?, out)
    }

    /// Describes what a folder holds, by name.
    pub fn list_files(&self, folder: GuestPath<'_>) -> Result<Vec<FileInfo>> {
        let call = Call { output_limit: LONGEST_LISTING, ..folder.call("entries", &[]) };
        let answer = self.ask_init(&call)?;
        // An entry takes many times its length once it is decoded, and their count comes first.
        let count = unpack::<usize>(&answer).filter(|&count| count <= MAX_ENTRIES);
        let entries: Vec<FileEntry> = count.and_then(|_| unpack(&answer)).ok_or_else(senseless)?;
        Ok(entries.into_iter().map(Into::into).collect())
    }

    /// Describes a file, a folder, or a link itself.
    pub fn stat_file(&self, path: GuestPath<'_>) -> Result<FileInfo> {
        let answer = self.ask_init(&path.call("stat", &[]))?;
        unpack::<FileEntry>(&answer).map(Into::into).ok_or_else(senseless)
    }

    /// Removes a file, a link or an empty folder.
    pub fn remove_file(&self, path: GuestPath<'_>) -> Result<()> {
        self.ask_init(&path.call("remove", &[])).map(drop)
    }

    /// The same, or a folder with all that it holds.
    pub fn remove_all(&self, path: GuestPath<'_>) -> Result<()> {
        self.ask_init(&path.call("remove-all", &[])).map(drop)
    }

    /// The absolute form of a path, which need not exist.
    pub(crate) fn resolve(&self, path: GuestPath<'_>) -> Result<PathBuf> {
        let call = Call { output_limit: LONGEST_PATH, ..path.call("resolve", &[]) };
        Ok(OsString::from_vec(self.ask_init(&call)?).into())
    }

    /// The output of one of the `files` commands.
    pub(crate) fn ask_init(&self, call: &Call) -> Result<Vec<u8>> {
        let outcome = self.exec(call)?;
        judge(&outcome, &outcome.stderr).map(|()| outcome.stdout)
    }

    /// Copies `contents` in, and creates the folders on the way.
    pub fn upload(
        &self,
        path: GuestPath<'_>,
        upload: Upload<'_>,
        contents: &mut dyn Read,
    ) -> Result<()> {
        let mut call = match upload {
            Upload::Archive(selection) => path.call("unpack", &selection.to_words()),
            Upload::File { mode, len } => {
                let mode = mode.map_or("-".into(), |mode| format!("{mode:o}"));
                let len = len.map_or("-".into(), |len| len.to_string());
                path.call("write", &[mode, len])
            }
        };
        call.interactive = true;
        let stream = self.stream(call)?;
        let mut buffer = vec![0; 64 << 10];
        loop {
            match contents.read(&mut buffer) {
                Ok(0) => break stream.close_input(),
                Ok(len) if stream.write(&buffer[..len]) => {}
                Ok(_) => break,
                Err(error) if error.kind() == Interrupted => {}
                Err(error) => {
                    return Err(ErrorKind::BadRequest.because(format_args!(
                        "cannot read the contents of {:?}: {error}",
                        path.path
                    )));
                }
            }
        }
        conclude(&stream, &mut std::io::sink())
    }
}

/// Passes on the output of a `files` command until its end.
pub fn conclude(stream: &Stream, out: &mut dyn Write) -> Result<()> {
    let mut complaint = Vec::new();
    while let Some(chunk) = stream.read() {
        out.write_all(&chunk.stdout).map_err(|_| Error::cancelled())?;
        complaint.extend(chunk.stderr.iter().take(LONGEST_COMPLAINT - complaint.len()));
    }
    judge(&stream.finish()?, &complaint)
}

/// Whether a command of init's went well, given its stderr.
pub fn judge(outcome: &Outcome, complaint: &[u8]) -> Result<()> {
    let complaint = String::from_utf8_lossy(&complaint[..complaint.len().min(LONGEST_COMPLAINT)]);
    let why = complaint.trim().trim_start_matches("coppice-init: ");
    let failed = |why: &str| Err(ErrorKind::GuestFailed.because(why));
    match (outcome.exit_code, &outcome.guest_failure) {
        (_, Some(failure)) => failed(failure),
        (0, _) if outcome.truncated => failed("init's answer is too long"),
        (0, _) => Ok(()),
        (NO_SUCH_FILE, _) => Err(ErrorKind::NotFound.because(why)),
        _ if outcome.out_of_memory => failed("the guest has too little memory for that"),
        (code, _) if why.is_empty() => failed(&format!("the copy ended early, with status {code}")),
        _ if why.starts_with(UNKNOWN_COMMAND) => Err(init_too_old("do that")),
        _ => Err(ErrorKind::BadRequest.because(why)),
    }
}

pub fn senseless() -> Error {
    ErrorKind::GuestFailed.because("init's answer makes no sense")
}
