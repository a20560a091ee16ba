//! The `volume` commands, for the disks that the monitor attaches. Each is known by its drive's index.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, fsconfig_create, fsconfig_set_string,
    fsmount, fsopen,
};

use crate::sys;

/// `volume mount INDEX PATH ro|rw`.
pub fn mount(index: &str, path: &str, mode: &str) -> Result<()> {
    let device = device(index)?;
    // The kernel learns of the disk from an interrupt. The monitor ends a wait that is too long.
    while File::open(&device).and_then(|mut disk| disk.seek(SeekFrom::End(0)))? == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    fs::create_dir_all(path).with_context(|| format!("cannot create the folder {path:?}"))?;
    let mut flags = MountFlags::NOATIME | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, mode == "ro");
    // With `discard`, what is deleted takes no room in the volume, and its next user cannot find it.
    let options = c"discard,noinit_itable,inode_readahead_blks=0";
    rustix::mount::mount(&device, path, "ext4", flags, options)
        .with_context(|| format!("cannot mount a disk at {path:?}"))
}

/// `volume flush INDEX`: leaves its file system whole on the disk, and frozen.
pub fn flush(index: &str) -> Result<()> {
    // A new mount finds the file system wherever calls have moved it.
    let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", device(index)?)?;
    match fsconfig_create(&context) {
        // A call has made it read-only, which has flushed it.
        Err(Errno::BUSY) => return Ok(()),
        created => created.context("cannot find its file system")?,
    }
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let root = rustix::fs::openat(mount, ".", OFlags::DIRECTORY, Mode::empty())?;
    rustix::fs::syncfs(&root).context("cannot write it")?;
    match sys::freeze_file_system(root.as_fd()) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
        frozen => frozen.context("cannot freeze it"),
    }
}

fn device(index: &str) -> Result<String> {
    let index: u8 = index.parse()?;
    ensure!(index < 26, "there is no drive {index}");
    Ok(format!("/dev/vd{}", char::from(b'a' + index)))
}
