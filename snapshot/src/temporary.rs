//! Files that get their real name only once they are whole.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

const TEMPORARY_PREFIX: &str = ".tmp";
const TEMPORARY_LETTERS: usize = 6;

/// Whether [`temporary`] could have chosen this name.
pub(crate) fn is_temporary(name: &str) -> bool {
    let random = name.strip_prefix(TEMPORARY_PREFIX).unwrap_or_default();
    random.len() == TEMPORARY_LETTERS && random.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Unlike `NamedTempFile::new_in` it keeps the errno, which tells a full disk from a wrong path.
pub(crate) fn temporary(folder: &Path) -> io::Result<NamedTempFile> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .rand_bytes(TEMPORARY_LETTERS)
        .make_in(folder, |path| options.open(path))
}
