//! Putting a file in place only once it is whole.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat, renameat, unlinkat};
use rustix::io::Errno;

/// Has `write` fill a new file, which then becomes `name` in `folder`. What was there is replaced,
/// never written through, unless it is a mount point.
pub fn replace(
    folder: BorrowedFd,
    name: &OsStr,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let open = |name: &OsStr, flags| {
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
        openat(folder, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
    };
    let scratch = format!(".coppice-{}", std::process::id());
    let discard = || unlinkat(folder, &scratch, AtFlags::empty());
    let _ = discard();
    // A file with no name leaves nothing behind if we are killed. Not every file system has them.
    let nameless = open(".".as_ref(), OFlags::TMPFILE);
    let named = nameless.is_err();
    let mut file = nameless.or_else(|_| open(scratch.as_ref(), OFlags::CREATE | OFlags::EXCL))?;
    let placed = write(&mut file).and_then(|()| {
        if !named {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            linkat(CWD, path, folder, &scratch, AtFlags::SYMLINK_FOLLOW)?;
        }
        match renameat(folder, &scratch, folder, name) {
            Err(Errno::BUSY) => {
                file.rewind()?;
                io::copy(&mut file, &mut open(name, OFlags::TRUNC | OFlags::NOFOLLOW)?).map(drop)
            }
            renamed => Ok(renamed?),
        }
    });
    let _ = discard();
    placed
}
