//! File systems of a test's own, which no other process sees. These need root.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::{io, panic, thread};

use tempfile::TempDir;

use crate::support::*;

const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587D;
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;

pub struct Mount {
    folder: TempDir,
}

impl Mount {
    /// Runs `test` with a tmpfs of this size, such as `8m`.
    pub fn tmpfs(size: &str, test: impl FnOnce(&Self) + Send) {
        Self::isolated(|mount| {
            mount.shell(&format!("mount -t tmpfs -o size={size} small mount"));
            test(mount);
        });
    }

    /// Runs `test` with an ext4 image on a loop device, which commits nothing unasked.
    pub fn ext4(test: impl FnOnce(&Self) + Send) {
        Self::isolated(|mount| {
            mount.shell("truncate -s 256M image && mkfs.ext4 -q image");
            mount.attach();
            test(mount);
        });
    }

    /// The namespace belongs to one thread, and to the processes that it starts.
    fn isolated(test: impl FnOnce(&Self) + Send) {
        let mount = Self { folder: TempDir::with_prefix("coppice-").unwrap() };
        let inside = || {
            // SAFETY: this shares no less memory or descriptors with the other threads.
            let failed = unsafe { libc::unshare(libc::CLONE_NEWNS) } != 0;
            assert!(!failed, "a mount namespace needs root: {}", io::Error::last_os_error());
            mount.shell("mount --make-rprivate / && mkdir mount");
            test(&mount);
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|why| panic::resume_unwind(why));
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("mount")
    }

    /// Holds up every write while `work` runs.
    pub fn stalled(&self, work: impl FnOnce()) {
        self.shell("fsfreeze --freeze mount");
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
        self.shell("fsfreeze --unfreeze mount");
        outcome.unwrap_or_else(|why| panic::resume_unwind(why));
    }

    /// Drops every write that was not synced, and mounts the image again.
    pub fn lose_power(&self) {
        fs::write(self.path().join("unsynced"), "lost").unwrap();
        let root = File::open(self.path()).unwrap();
        assert_ne!(root.metadata().unwrap().dev(), self.folder.path().metadata().unwrap().dev());
        let flags = EXT4_GOING_FLAGS_NOLOGFLUSH;
        // SAFETY: the call reads one `u32`, which outlives it.
        let result = unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN, &raw const flags) };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
        drop(root);
        // Another test's child holds our descriptors between its fork and its exec.
        eventually(|| {
            rustix::mount::unmount(self.path(), rustix::mount::UnmountFlags::empty())
                .map_err(|error| error.to_string())
        });
        self.attach();
        let unsynced = fs::read(self.path().join("unsynced")).unwrap_or_default();
        assert!(unsynced.is_empty(), "an unsynced write survived, so this proves nothing");
    }

    fn attach(&self) {
        self.shell("mount -o loop,commit=600,noauto_da_alloc image mount");
    }

    fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.folder.path())
            .env("PATH", "/usr/sbin:/usr/bin");
        Ran::from(shell.output().unwrap()).ends(0, "");
    }
}
