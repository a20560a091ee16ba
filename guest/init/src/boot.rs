//! Turns a bare initramfs into the system that calls expect.

use std::ffi::CStr;
use std::fs::{self, Metadata, Permissions};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_move, mount_remount,
    move_mount, open_tree, unmount,
};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit, umask};

use crate::{complain, etc, network, sys};

pub const DISK: &str = "/dev/vda";
/// What the initramfs brings for every image, and where calls find it.
const SHIPPED: &str = "/coppice";
pub const SHIPPED_AT: &str = "/run/coppice";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const INERT: MountFlags = PLAIN.union(MountFlags::NOEXEC);

/// Only for PID 1.
pub fn set_up() -> Result<()> {
    umask(Mode::from_raw_mode(0o022));
    mount_devices()?;
    occupy_standard_descriptors()?;
    let initramfs = in_initramfs()?;
    let shipped = (initramfs && Path::new(SHIPPED).is_dir()).then(|| {
        open_tree(CWD, SHIPPED, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
    });
    let shipped = shipped.transpose().with_context(|| format!("cannot hold on to {SHIPPED}"))?;
    if initramfs && Path::new(DISK).exists() {
        switch_root().with_context(|| format!("cannot make {DISK} the ext4 root"))?;
        mount_devices()?;
    }
    mount_new("proc", "/proc", INERT, c"")?;
    mount_new("sysfs", "/sys", INERT, c"")?;
    mount_new("cgroup2", "/sys/fs/cgroup", INERT, c"nsdelegate")?;
    let expected = folders_in("/run");
    // What a tmpfs holds outlives the call that wrote it, so together they must not fill RAM.
    mount_new("tmpfs", "/run", PLAIN, c"mode=755,size=10%")?;
    mount_new("tmpfs", "/dev/shm", PLAIN, c"mode=1777,size=50%")?;
    if let Some(tree) = shipped {
        mount_shipped(tree).with_context(|| format!("cannot mount {SHIPPED_AT}"))?;
    }

    // Calls run without these, as they must on a read-only root or a smaller kernel.
    let terminals = c"gid=5,mode=620,ptmxmode=666";
    let comforts = [
        mount_new("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals),
        mount_new("mqueue", "/dev/mqueue", INERT, c""),
        link_descriptors().context("cannot link /dev/fd"),
        remake(expected).context("cannot make the image's folders in /run"),
        open_up_tmp().context("cannot prepare /tmp"),
        etc::set_up().context("cannot prepare /etc"),
        sys::loopback_up().context("cannot bring up the loopback interface"),
        network::set_up().context("cannot set up the network"),
    ];
    for error in comforts.into_iter().filter_map(Result::err) {
        complain(format_args!("{error:#}"));
    }

    let files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;
    // Memory needs no such care. The OOM killer never picks PID 1, and with no swap neither our
    // heap nor our code, which lies in the initramfs, can be evicted.
    sys::take_priority().context("cannot raise init's priority")?;
    sys::return_freed_memory();
    Ok(())
}

fn mount_new(kind: &str, at: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(at).with_context(|| format!("cannot create {at}"))?;
    match mount(kind, at, kind, flags, options) {
        // Busy means that the kernel has mounted it there already.
        Ok(()) | Err(Errno::BUSY) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot mount {kind} on {at}")),
    }
}

fn mount_shipped(tree: OwnedFd) -> Result<()> {
    fs::create_dir_all(SHIPPED_AT)?;
    move_mount(tree, "", CWD, SHIPPED_AT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    Ok(mount_remount(SHIPPED_AT, MountFlags::BIND | MountFlags::RDONLY | PLAIN, "")?)
}

fn mount_devices() -> Result<()> {
    mount_new("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755,size=1m")
}

/// With no console the kernel leaves 0, 1 and 2 closed, and our own descriptors would land there.
fn occupy_standard_descriptors() -> Result<()> {
    loop {
        let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty());
        let null = null.context("cannot open /dev/null")?;
        if null.as_raw_fd() > 2 {
            return Ok(());
        }
        let _ = null.into_raw_fd();
    }
}

fn in_initramfs() -> Result<bool> {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    let kind = rustix::fs::statfs("/").context("cannot examine /")?.f_type;
    Ok(matches!(kind, RAMFS_MAGIC | libc::TMPFS_MAGIC))
}

/// Moves the disk on top of `/`. After a plain `chroot` the kernel would refuse calls both user
/// namespaces and `pivot_root`.
fn switch_root() -> Result<()> {
    const STAGE: &str = "/disk";
    fs::create_dir_all(STAGE)?;
    // No `discard`: it makes every deletion wait on the device. A call can run `fstrim`.
    // No thread to clear inode tables later, which would dirty the disk of an idle guest. And no
    // reading ahead in them, which would cost a call 32 pages for each file that it is first to open.
    let options = c"noinit_itable,inode_readahead_blks=0";
    let mount_disk = |flags| mount(DISK, STAGE, "ext4", MountFlags::NOATIME | flags, options);
    match mount_disk(MountFlags::empty()) {
        Err(Errno::ACCESS | Errno::ROFS) => mount_disk(MountFlags::RDONLY)?,
        mounted => mounted?,
    }
    unmount("/dev", UnmountFlags::DETACH)?;
    chdir(STAGE)?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(chdir("/")?)
}

fn link_descriptors() -> std::io::Result<()> {
    symlink("/proc/self/fd", "/dev/fd")?;
    symlink("/proc/self/fd/0", "/dev/stdin")?;
    symlink("/proc/self/fd/1", "/dev/stdout")?;
    symlink("/proc/self/fd/2", "/dev/stderr")
}

pub fn folders_in(path: &str) -> Vec<(PathBuf, Metadata)> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let found = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    found.filter(|(path, about)| about.is_dir() && path != SHIPPED_AT).collect()
}

/// Servers such as PostgreSQL expect their folder in `/run`, and may not make it themselves.
pub fn remake(folders: Vec<(PathBuf, Metadata)>) -> std::io::Result<()> {
    folders.into_iter().try_for_each(|(path, about)| {
        fs::create_dir_all(&path)?;
        chown(&path, Some(about.uid()), Some(about.gid()))?;
        fs::set_permissions(&path, about.permissions())
    })
}

fn open_up_tmp() -> std::io::Result<()> {
    fs::create_dir_all("/tmp")?;
    if fs::metadata("/tmp")?.permissions().mode() & 0o7777 != 0o1777 {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    Ok(())
}
