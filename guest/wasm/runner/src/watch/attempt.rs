//! Whether a system call of a confined program is about to run into its walls.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libc::c_long;
use rustix::fs::{StatVfsMountFlags, statvfs};

/// The flags with which opening a file may change it.
pub const WRITING: u32 =
    (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC).cast_unsigned();

pub struct Denial {
    /// As the audit log has it.
    pub kind: &'static str,
    pub target: String,
}

/// A call that changes files.
pub struct Change {
    pub call: c_long,
    effect: Effect,
    /// Which arguments are its paths, each after the one that is its folder, if it has one.
    paths: &'static [(Option<usize>, usize)],
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// On the file that the path leads to.
    File,
    /// On the folder that holds the path.
    Entry,
    /// The same, unless the path exists.
    NewEntry,
}

const FIRST: &[(Option<usize>, usize)] = &[(None, 0)];
const FIRST_AT: &[(Option<usize>, usize)] = &[(Some(0), 1)];

const fn change(call: c_long, effect: Effect, paths: &'static [(Option<usize>, usize)]) -> Change {
    Change { call, effect, paths }
}

pub const CHANGES: [Change; 20] = [
    change(libc::SYS_creat, Effect::File, FIRST),
    change(libc::SYS_truncate, Effect::File, FIRST),
    change(libc::SYS_chmod, Effect::File, FIRST),
    change(libc::SYS_fchmodat, Effect::File, FIRST_AT),
    change(libc::SYS_chown, Effect::File, FIRST),
    change(libc::SYS_fchownat, Effect::Entry, FIRST_AT),
    change(libc::SYS_unlink, Effect::Entry, FIRST),
    change(libc::SYS_unlinkat, Effect::Entry, FIRST_AT),
    change(libc::SYS_rmdir, Effect::Entry, FIRST),
    change(libc::SYS_rename, Effect::Entry, &[(None, 0), (None, 1)]),
    change(libc::SYS_renameat, Effect::Entry, &[(Some(0), 1), (Some(2), 3)]),
    change(libc::SYS_renameat2, Effect::Entry, &[(Some(0), 1), (Some(2), 3)]),
    change(libc::SYS_mkdir, Effect::NewEntry, FIRST),
    change(libc::SYS_mkdirat, Effect::NewEntry, FIRST_AT),
    change(libc::SYS_mknod, Effect::NewEntry, FIRST),
    change(libc::SYS_mknodat, Effect::NewEntry, FIRST_AT),
    change(libc::SYS_link, Effect::NewEntry, &[(None, 1)]),
    change(libc::SYS_linkat, Effect::NewEntry, &[(Some(2), 3)]),
    change(libc::SYS_symlink, Effect::NewEntry, &[(None, 1)]),
    change(libc::SYS_symlinkat, Effect::NewEntry, &[(Some(1), 2)]),
];

struct Caller {
    folder: PathBuf,
    memory: File,
    arguments: [u64; 6],
}

/// We are in the caller's root, so its paths mean the same to us.
pub fn judge(call: &libc::seccomp_notif) -> Option<Denial> {
    let folder = PathBuf::from(format!("/proc/{}", call.pid));
    let memory = File::open(folder.join("mem")).ok()?;
    let caller = Caller { folder, memory, arguments: call.data.args };
    let (effect, paths) = match c_long::from(call.data.nr) {
        libc::SYS_connect => return caller.reach(1),
        libc::SYS_sendto => return caller.reach(4),
        libc::SYS_open => (Effect::File, FIRST),
        libc::SYS_openat => (Effect::File, FIRST_AT),
        libc::SYS_openat2 if u32::from_ne_bytes(caller.read(2)) & WRITING != 0 => {
            (Effect::File, FIRST_AT)
        }
        other => CHANGES.iter().find(|it| it.call == other).map(|it| (it.effect, it.paths))?,
    };
    let mut paths = paths.iter().filter_map(|&(folder, path)| caller.path(folder, path));
    let path = paths.find(|path| is_denied(path, effect))?;
    Some(Denial { kind: "write", target: path.to_string_lossy().into() })
}

/// All that is not granted for writing is mounted read-only.
fn is_denied(path: &Path, effect: Effect) -> bool {
    // Python tries to cache its bytecode at every import, and bash opens its terminal at its start.
    if path.iter().any(|part| part == "__pycache__") || path == "/dev/tty" {
        return false;
    }
    let is_special = |path: &Path| path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
    let changed = match effect {
        Effect::File if is_special(path) || path.starts_with("/dev/fd") => return false,
        Effect::NewEntry if path.symlink_metadata().is_ok() => return false,
        Effect::File => path,
        Effect::Entry | Effect::NewEntry => path.parent().unwrap_or(path),
    };
    let nearest = changed.ancestors().find_map(|above| statvfs(above).ok());
    nearest.is_some_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

impl Caller {
    /// What an argument points to, with zeros where that cannot be read.
    fn read<const N: usize>(&self, argument: usize) -> [u8; N] {
        let mut bytes = [0; N];
        let _ = self.memory.read_at(&mut bytes, self.arguments[argument]);
        bytes
    }

    fn path(&self, folder: Option<usize>, path: usize) -> Option<PathBuf> {
        let bytes = self.read::<{ libc::PATH_MAX as usize }>(path);
        let path =
            Path::new(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()));
        let start = match folder.map(|argument| self.arguments[argument] as i32) {
            _ if path.as_os_str().is_empty() => return None,
            _ if path.is_absolute() => return Some(path.into()),
            None | Some(libc::AT_FDCWD) => "cwd".into(),
            Some(fd) => format!("fd/{fd}"),
        };
        Some(self.folder.join(start).read_link().ok()?.join(path))
    }

    fn reach(&self, argument: usize) -> Option<Denial> {
        let bytes = self.read::<24>(argument);
        let address: IpAddr = match i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
            libc::AF_INET => (*bytes[4..].first_chunk::<4>()?).into(),
            libc::AF_INET6 => (*bytes[8..].first_chunk::<16>()?).into(),
            _ => return None,
        };
        let target = SocketAddr::new(address, u16::from_be_bytes([bytes[2], bytes[3]]));
        Some(Denial { kind: "socket", target: target.to_string() })
    }
}
