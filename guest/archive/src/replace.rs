//! Putting a file in place only once it is whole.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, MemfdFlags, Mode, OFlags, fallocate, linkat, memfd_create,
    openat, renameat, unlinkat,
};
use rustix::io::Errno;

/// Has `write` fill a scratch file, and then copies that into `file`. So the file's other names, and
/// those who have it open, see the change; and if `write` fails there is none.
pub fn overwrite(
    folder: Option<BorrowedFd>,
    file: &mut File,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let mode = Mode::RUSR | Mode::WUSR;
    // A user may be allowed to write a file, and not its folder.
    let scratch = folder
        .ok_or(Errno::ACCESS)
        .and_then(|folder| openat(folder, ".", flags, mode))
        .or_else(|_| openat(CWD, std::env::temp_dir(), flags, mode))
        .or_else(|_| memfd_create("scratch", MemfdFlags::CLOEXEC));
    let mut scratch = File::from(scratch?);
    write(&mut scratch)?;
    let len = scratch.stream_position()?;
    // Better to find the disk full now than halfway.
    if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
        fallocate(&*file, FallocateFlags::KEEP_SIZE, 0, len)
    {
        return Err(full.into());
    }
    scratch.rewind()?;
    io::copy(&mut scratch, file)?;
    file.set_len(len)
}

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
