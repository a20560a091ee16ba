//! The process tier's walls: a root that holds only what is granted, no network, and no privileges.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;

use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use wasmtime::error::Context;
use wasmtime::{Result, bail};

use crate::watch::Watch;

/// What any program needs, read-only, as far as the image has it.
#[rustfmt::skip]
const SYSTEM: [&str; 13] = [
    "/bin", "/etc", "/lib", "/lib64", "/opt", "/proc", "/sbin", "/usr",
    "/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero",
];
/// Any folder would do to build the root on, since only our own namespace sees it.
const STAGE: &str = "/dev/shm";

/// Returns the program's exit code.
pub fn run(mut args: &[&str]) -> Result<i32> {
    let mut folders = Vec::new();
    let mut network = false;
    let mut halt = false;
    let (program, args) = loop {
        args = match args {
            [flag @ ("--read" | "--write"), folder, rest @ ..] => {
                folders.push((Path::new(*folder), *flag == "--write"));
                rest
            }
            ["--network", rest @ ..] => {
                network = true;
                rest
            }
            ["--halt", rest @ ..] => {
                halt = true;
                rest
            }
            ["--", program, rest @ ..] => break (program, rest),
            _ => bail!(
                "`confine` takes --read FOLDER, --write FOLDER, --network, --halt and -- PROGRAM"
            ),
        }
    };
    let mut spaces = UnshareFlags::NEWNS | UnshareFlags::NEWIPC;
    spaces.set(UnshareFlags::NEWNET, !network);
    // SAFETY: the table of descriptors is not among them, and there is no other thread.
    unsafe { thread::unshare_unsafe(spaces) }.context("cannot make namespaces")?;
    enter_root(folders)?;
    let mut command = Command::new(program);
    command.args(args);
    let watched = Watch { network: !network, halt }.run(command, give_up_privileges);
    watched.with_context(|| format!("cannot run {program:?}"))
}

fn enter_root(mut folders: Vec<(&Path, bool)>) -> Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let has_root = folders.iter().any(|(path, _)| path.parent().is_none());
    if !has_root {
        let system = SYSTEM.map(Path::new).into_iter().filter(|path| path.exists());
        folders.extend(system.map(|path| (path, false)));
    }
    // Rights add up, and a folder is mounted before those in it.
    let writable: Vec<_> = folders.iter().filter(|folder| folder.1).map(|each| each.0).collect();
    folders.retain(|(path, write)| *write || !writable.iter().any(|wider| path.starts_with(wider)));
    folders.sort();
    let copy = |(path, writable): (&Path, bool)| {
        detach(path, writable).with_context(|| format!("cannot open the granted folder {path:?}"))
    };
    let trees: Vec<_> = folders.iter().copied().map(copy).collect::<Result<_>>()?;
    let mut trees =
        folders.iter().map(|(path, _)| (*path, path.is_dir())).zip(trees).collect::<Vec<_>>();

    let attach = |tree: &OwnedFd, at: &Path| {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        mount::move_mount(tree, "", CWD, at, flags)
    };
    let scratch = |at| mount::mount("tmpfs", at, "tmpfs", MountFlags::NODEV, None);
    if has_root { attach(&trees.remove(0).1, STAGE.as_ref()) } else { scratch(STAGE) }?;
    rustix::process::chroot(STAGE)?;
    rustix::process::chdir("/")?;
    if !has_root {
        for folder in ["/tmp", "/dev/shm"] {
            fs::create_dir_all(folder)?;
            scratch(folder)?;
        }
        for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
            std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
        }
    }
    for ((path, is_folder), tree) in trees {
        let mounted = || -> Result<()> {
            if is_folder {
                fs::create_dir_all(path)?;
            } else if !path.exists() {
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(path, "")?;
            }
            Ok(attach(&tree, path)?)
        };
        mounted().with_context(|| format!("cannot mount {path:?}"))?;
    }
    if !has_root {
        mount::mount_remount("/", MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

/// A copy of the mounts at and under `path`, attached nowhere yet.
fn detach(path: &Path, writable: bool) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = mount::open_tree(CWD, path, flags | OpenTreeFlags::AT_RECURSIVE)?;
    let attr_set = if writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let fd = tree.as_raw_fd();
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let size = size_of_val(&change);
    let change = &raw const change;
    // SAFETY: the kernel only reads the path and `change`, which outlive the call.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, change, size) } {
        0 => Ok(tree),
        _ => Err(std::io::Error::last_os_error().into()),
    }
}

/// It stays user 0, so that it owns the files that other calls do.
fn give_up_privileges() -> Result<()> {
    // Landlock keeps it from signalling or tracing any process but its own, and forbids gaining
    // privileges, so the capabilities do not come back at `exec`.
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    rules.scope(Scope::Signal | Scope::AbstractUnixSocket)?.create()?.restrict_self()?;
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(thread::set_capabilities(None, sets)?)
}
