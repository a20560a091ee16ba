//! The `disk` commands, with which images are made. They need no program of the image.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{MountFlags, OpenTreeFlags, mount_remount, open_tree};

use crate::boot::{DISK, folders_in, remake};
use crate::sys;

/// `disk grow`: makes the root file system fill its disk.
pub fn grow() -> Result<()> {
    let bytes = File::open(DISK).and_then(|mut disk| disk.seek(SeekFrom::End(0)));
    let bytes = bytes.with_context(|| format!("cannot measure {DISK}"))?;
    let root = File::open("/").context("cannot open /")?;
    let blocks = bytes / rustix::fs::fstatvfs(&root).context("cannot examine /")?.f_bsize;
    sys::resize_ext4(root.as_fd(), blocks).context("cannot resize the root file system")?;
    Ok(rustix::fs::syncfs(root)?)
}

/// `disk discard`: what is deleted from now on becomes holes in the disk.
pub fn discard() -> Result<()> {
    mount_remount("/", MountFlags::NOATIME, "discard").context("cannot remount /")
}

/// `disk seal`: ends every other process, and leaves the file system clean and read-only.
pub fn seal() -> Result<()> {
    sys::kill_all();
    keep_folders_of_run().context("cannot keep the folders in /run")?;
    rustix::fs::sync();
    let mut sealed = Err(Errno::BUSY);
    // It is busy until the last process with a file open for writing has gone.
    for _ in 0..600 {
        sealed = mount_remount("/", MountFlags::RDONLY, "");
        if sealed != Err(Errno::BUSY) {
            break;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    sealed.context("cannot make / read-only")
}

/// `/run` is in RAM, and every boot makes in it the folders that the disk has underneath.
fn keep_folders_of_run() -> Result<()> {
    let disk =
        open_tree(CWD, "/", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let on_disk = |path: PathBuf| format!("/proc/self/fd/{}{}", disk.as_raw_fd(), path.display());
    let folders = folders_in("/run").into_iter().map(|(path, about)| (on_disk(path).into(), about));
    Ok(remake(folders.collect())?)
}
