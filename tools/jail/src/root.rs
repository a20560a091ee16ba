//! The jail's file system.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, lchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{
    CWD, Dev, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, makedev, mknodat, openat2,
    statvfs,
};
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::{chdir, fchdir, pivot_root};
use rustix::thread::{UnshareFlags, unshare_unsafe};

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);
const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// Proof that the jail's root is this process's, and that no path leads out of it.
pub struct Root {
    uid: u32,
    gid: u32,
}

/// One of the host's files, which can be mounted after its path is out of reach.
pub struct Detached(OwnedFd);

/// Takes a mount namespace whose changes the host never sees. The host's still arrive, so that an
/// orchestrator can mount a drive in a running jail.
pub fn unshare() -> Result<()> {
    // SAFETY: the table of descriptors is not among what is unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWIPC) }
        .and_then(|()| {
            mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        })
        .context("cannot make a mount namespace, which takes CAP_SYS_ADMIN")
}

/// The nodes that a jail gets. That of userfaultfd has a number only if the kernel gave it one.
pub fn host_devices() -> Vec<(&'static str, Dev)> {
    const MISC: u32 = 10;
    let misc = fs::read_to_string("/proc/misc").unwrap_or_default();
    let userfaultfd =
        misc.lines().find_map(|line| line.strip_suffix(" userfaultfd")?.trim().parse().ok());
    let mut devices = vec![
        ("/dev/kvm", makedev(MISC, 232)),
        ("/dev/net/tun", makedev(MISC, 200)),
        ("/dev/urandom", makedev(1, 9)),
    ];
    devices.extend(userfaultfd.map(|minor| ("/dev/userfaultfd", makedev(MISC, minor))));
    devices
}

impl Detached {
    pub fn open(path: &Path) -> Result<Self> {
        // A device could be written even through a read-only mount.
        ensure!(path.is_file(), "{path:?} is not a file");
        mount::open_tree(CWD, path, CLONE)
            .map(Self)
            .with_context(|| format!("cannot mount {path:?}"))
    }
}

impl Root {
    /// Makes this folder the root, and gives it to the tenant.
    pub fn enter(folder: &Path, uid: u32, gid: u32) -> Result<Self> {
        let pivot = || -> io::Result<StatVfsMountFlags> {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let folder = openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
            let whole = OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
            let tree = mount::open_tree(&folder, "", CLONE | whole)?;
            let by_descriptor =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            mount::move_mount(&tree, "", &folder, "", by_descriptor)?;
            fchdir(&tree)?;
            // This leaves the old root on top of the new, so it needs no folder to be put in.
            pivot_root(".", ".")?;
            mount::unmount(".", UnmountFlags::DETACH)?;
            chdir("/")?;
            lchown("/", Some(uid), Some(gid))?;
            fs::set_permissions("/", Permissions::from_mode(0o700))?;
            Ok(statvfs("/")?.f_flag)
        };
        let flags = pivot().with_context(|| format!("cannot make {folder:?} the root"))?;
        ensure!(
            !flags.contains(StatVfsMountFlags::NOEXEC),
            "{folder:?} is on a noexec mount, where the monitor cannot run: \
             choose another --chroot-base-dir"
        );
        Ok(Self { uid, gid })
    }

    pub fn make_devices(&self, devices: &[(&str, Dev)]) -> Result<()> {
        let dev = Path::new("/dev");
        self.make_folders(dev)?;
        // Only where it must be, since it hides any nodes that an orchestrator has put there.
        if statvfs(dev).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NODEV)) {
            self.mount_scratch(dev)?;
        }
        for &(path, number) in devices {
            self.make_parents(Path::new(path))?;
            let make = || {
                remove(Path::new(path))?;
                mknodat(CWD, path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number)?;
                lchown(path, Some(self.uid), Some(self.gid))
            };
            make().with_context(|| format!("cannot make {path} in the jail"))?;
        }
        Ok(())
    }

    /// Gives the tenant a copy of its own, so that no two share the pages of their code.
    pub fn install(&self, mut original: File, path: &Path, mode: u32) -> Result<()> {
        let mut copy = self.replace(path, mode)?;
        io::copy(&mut original, &mut copy)
            .map(drop)
            .with_context(|| format!("cannot copy {path:?} into the jail"))
    }

    /// A new file. What was there may be a link to another, so it is never written.
    pub fn replace(&self, path: &Path, mode: u32) -> Result<File> {
        remove(path)
            .and_then(|()| File::options().write(true).create_new(true).mode(mode).open(path))
            .with_context(|| format!("cannot create {path:?} in the jail"))
    }

    /// Makes those that are missing, as the tenant's.
    pub fn make_folders(&self, path: &Path) -> Result<()> {
        self.make_parents(path)?;
        match path.symlink_metadata() {
            Ok(found) => ensure!(found.is_dir(), "{path:?} in the jail is not a folder"),
            Err(_) => fs::create_dir(path)
                .and_then(|()| lchown(path, Some(self.uid), Some(self.gid)))
                .with_context(|| format!("cannot make {path:?} in the jail"))?,
        }
        Ok(())
    }

    fn make_parents(&self, path: &Path) -> Result<()> {
        path.parent().map_or(Ok(()), |parent| self.make_folders(parent))
    }

    /// Covers a folder with an empty one, which the tenant can only read.
    pub fn mount_scratch(&self, path: &Path) -> Result<()> {
        self.make_folders(path)?;
        mount::mount("jail", path, "tmpfs", INERT, c"mode=755")
            .with_context(|| format!("cannot mount a tmpfs on {path:?} in the jail"))
    }

    pub fn mount_read_only(&self, Detached(file): &Detached, path: &Path) -> Result<()> {
        self.make_parents(path)?;
        if !path.symlink_metadata().is_ok_and(|found| found.is_file()) {
            self.replace(path, 0o444)?;
        }
        let sealed = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NODEV | INERT;
        mount::move_mount(file, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .and_then(|()| mount::mount_remount(path, sealed, ""))
            .with_context(|| format!("cannot mount {path:?} in the jail"))
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error),
    })
}
