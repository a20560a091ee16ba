//! Files in and out. Init's own program does the work, as a streaming call.

use std::io::ErrorKind::Interrupted;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use coppice_api::{Error, ErrorKind, Result};
use coppice_protocol::{NO_SUCH_FILE, files_command};

use super::Sandbox;
use super::stream::Stream;
use crate::sandbox::Call;

const LONGEST_COMPLAINT: usize = 8 << 10;

/// What goes into a sandbox.
#[derive(Clone, Copy, Debug)]
pub enum Upload {
    /// One file's contents, which are written once they are whole.
    File {
        /// By default that of the file that it replaces, or else 644.
        mode: Option<u32>,
        /// How many bytes there will be, if that is known.
        len: Option<u64>,
    },
    /// A tar archive, to unpack in a folder.
    Archive,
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
    fn call(self, action: &str, more: &[&str]) -> Call {
        let mut words = vec![action.as_bytes(), self.path.as_os_str().as_bytes()];
        words.extend(more.iter().map(|word| word.as_bytes()));
        let argv = files_command(&words);
        Call { user: self.user.map(Into::into), trusted: false, ..Call::argv(argv) }
    }
}

impl Sandbox {
    /// Copies a file out, or with `archive` any file or folder as a tar stream.
    pub fn download(&self, path: GuestPath<'_>, archive: bool, out: &mut dyn Write) -> Result<()> {
        let action = if archive { "pack" } else { "read" };
        conclude(&self.stream(path.call(action, &[]))?, out)
    }

    /// Copies `contents` in, and creates the folders on the way.
    pub fn upload(
        &self,
        path: GuestPath<'_>,
        upload: Upload,
        contents: &mut dyn Read,
    ) -> Result<()> {
        let mut call = match upload {
            Upload::Archive => path.call("unpack", &[]),
            Upload::File { mode, len } => {
                let mode = mode.map_or("-".into(), |mode| format!("{mode:o}"));
                let len = len.map_or("-".into(), |len| len.to_string());
                path.call("write", &[&mode, &len])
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

fn conclude(stream: &Stream, out: &mut dyn Write) -> Result<()> {
    let mut complaint = Vec::new();
    while let Some(chunk) = stream.read() {
        out.write_all(&chunk.stdout).map_err(|_| Error::cancelled())?;
        complaint.extend(chunk.stderr.iter().take(LONGEST_COMPLAINT - complaint.len()));
    }
    let outcome = stream.finish()?;
    let complaint = String::from_utf8_lossy(&complaint);
    let why = complaint.trim().trim_start_matches("coppice-init: ");
    match (outcome.exit_code, outcome.guest_failure) {
        (_, Some(failure)) => Err(ErrorKind::GuestFailed.because(failure)),
        (0, _) if !outcome.truncated => Ok(()),
        (NO_SUCH_FILE, _) => Err(ErrorKind::NotFound.because(why)),
        (code, _) if why.is_empty() => Err(ErrorKind::GuestFailed
            .because(format_args!("the copy ended early, with status {code}"))),
        _ => Err(ErrorKind::BadRequest.because(why)),
    }
}
