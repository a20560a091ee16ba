//! The listings and hashes from which the host finds what differs between two snapshots.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, Statx, StatxFlags, openat, readlinkat, statx,
};
use sha2::{Digest, Sha256};

use super::from_root;
use crate::complain;
use crate::pipes::unbuffered;

/// Opening a FIFO or a terminal with these neither waits nor has an effect.
const READ: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// `files list ROOT`: a record for each entry below `ROOT` in its file system, with `ROOT` as `/`.
pub fn list(root: &Path) -> Result<()> {
    let root = root.canonicalize().with_context(|| format!("cannot list {root:?}"))?;
    // The kernel unpacked this program as it booted. Uptime would not do: it stands still while
    // a snapshot waits, so the wall time less the uptime moves with every restore.
    let program = statx(CWD, "/proc/self/exe", AtFlags::empty(), StatxFlags::CTIME);
    let boot = ctime(&program.context("cannot tell when the guest booted")?);
    let mut out = BufWriter::new(unbuffered(io::stdout())?);
    list_tree(&CString::new(root.into_os_string().into_vec())?, boot, &mut out)?;
    Ok(out.flush()?)
}

/// `files hash ROOT`: a record for each path of that listing on stdin.
pub fn hash(root: &Path) -> Result<()> {
    let root = root.canonicalize().with_context(|| format!("cannot read {root:?}"))?;
    let mut out = BufWriter::new(io::stdout().lock());
    let mut failures = 0;
    for path in io::stdin().lock().split(0) {
        let path = CString::new(path?)?;
        let mut place = if path.as_bytes().starts_with(b"/") { root.clone() } else { ".".into() };
        place.extend(from_root(path.as_bytes()));
        let place = CString::new(place.into_os_string().into_vec())?;
        match examine(CWD, &place).and_then(|stat| digest(CWD, &place, &stat)) {
            Ok(digest) => {
                out.write_all(&[digest.as_bytes(), b" ", path.as_bytes_with_nul()].concat())?
            }
            Err(error) => {
                complain(format_args!("cannot hash {path:?}: {error}"));
                failures += 1;
            }
        }
    }
    out.flush()?;
    ensure!(failures == 0, "{failures} of the paths could not be hashed");
    Ok(())
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A directory that is being listed.
struct Level {
    dir: OwnedFd,
    /// Last first.
    names: Vec<CString>,
    path_len: usize,
}

/// Walks by descriptor, without recursion, so that no depth or length of path is too much.
fn list_tree(root: &CStr, boot: i128, out: &mut impl Write) -> Result<()> {
    let mount = examine(CWD, root)?.stx_mnt_id;
    let mut levels: Vec<Level> = Vec::new();
    let mut path = b"/".to_vec();
    let mut name = root.to_owned();
    loop {
        let dir = levels.last().map_or(CWD, |level| level.dir.as_fd());
        match visit(dir, &name, &path, mount, boot, out) {
            Ok(below) => levels.extend(below),
            // A background process has deleted it since we saw its name.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                return Err(error)
                    .context(format!("cannot list {:?}", String::from_utf8_lossy(&path)));
            }
        }
        name = loop {
            let Some(level) = levels.last_mut() else {
                return Ok(());
            };
            if let Some(name) = level.names.pop() {
                path.truncate(level.path_len);
                break name;
            }
            levels.pop();
        };
        if path != b"/" {
            path.push(b'/');
        }
        path.extend(name.as_bytes());
    }
}

/// Writes one entry's record, and opens it if it is a directory.
fn visit(
    dir: BorrowedFd,
    name: &CStr,
    path: &[u8],
    mount: u64,
    boot: i128,
    out: &mut impl Write,
) -> io::Result<Option<Level>> {
    let stat = examine(dir, name)?;
    if stat.stx_mnt_id != mount {
        return Ok(None);
    }
    let is_dir = kind(&stat) == FileType::Directory;
    let (size, stamp) = match ctime(&stat) {
        _ if is_dir => (0, "-".into()),
        changed if changed < boot => (stat.stx_size, format!("t{changed}")),
        // Two forks can write different bytes in the same tick of the clock.
        _ => (stat.stx_size, digest(dir, name, &stat)?),
    };
    write!(out, "{:o} {} {} {size} {stamp} ", stat.stx_mode, stat.stx_uid, stat.stx_gid)?;
    out.write_all(path)?;
    out.write_all(b"\0")?;
    if !is_dir {
        return Ok(None);
    }
    let dir = openat(dir, name, READ | OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
    let names = Dir::read_from(&dir)?.map(|entry| Ok(entry?.file_name().to_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !matches!(name.as_bytes(), b"." | b".."));
    names.sort_unstable_by(|a, b| b.cmp(a));
    Ok(Some(Level { dir, names, path_len: path.len() }))
}

/// `h` and the SHA-256 of a file's contents, a link's target, or anything else's device number.
fn digest(dir: BorrowedFd, name: &CStr, stat: &Statx) -> io::Result<String> {
    let mut hasher = Sha256::new();
    match kind(stat) {
        FileType::RegularFile => {
            let file = File::from(openat(dir, name, READ | OFlags::NOFOLLOW, Mode::empty())?);
            // Bounded, since the file may be growing.
            io::copy(&mut file.take(stat.stx_size), &mut hasher)?;
        }
        FileType::Symlink => hasher.update(readlinkat(dir, name, Vec::new())?.as_bytes()),
        _ => hasher.update(format!("{}:{}", stat.stx_rdev_major, stat.stx_rdev_minor)),
    }
    Ok(format!("h{}", hex(&hasher.finalize())))
}

fn examine(dir: BorrowedFd, name: &CStr) -> io::Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
    Ok(statx(dir, name, AtFlags::SYMLINK_NOFOLLOW, wanted)?)
}

fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

/// In nanoseconds since 1970.
fn ctime(stat: &Statx) -> i128 {
    i128::from(stat.stx_ctime.tv_sec) * 1_000_000_000 + i128::from(stat.stx_ctime.tv_nsec)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    const ABC: &str = "hba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// The size, stamp and path of each record for a small tree.
    fn listing(boot: i128) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("dir")).unwrap();
        fs::write(root.path().join("dir/a b\n"), "abc").unwrap();
        std::os::unix::fs::symlink("abc", root.path().join("link")).unwrap();
        rustix::fs::mkfifoat(CWD, root.path().join("pipe"), Mode::RWXU).unwrap();
        let mut out = Vec::new();
        let root = CString::new(root.path().as_os_str().as_bytes()).unwrap();
        list_tree(&root, boot, &mut out).unwrap();
        let out = String::from_utf8(out).unwrap();
        let records = out.split_terminator('\0');
        records.map(|record| record.splitn(4, ' ').last().unwrap().into()).collect()
    }

    #[test]
    fn files_changed_since_boot_are_hashed() {
        let records = listing(0);
        let file = format!("3 {ABC} /dir/a b\n");
        let link = format!("3 {ABC} /link");
        assert_eq!(records[..4], ["0 - /", "0 - /dir", &file, &link]);
        assert!(records[4].starts_with("0 h") && records[4].ends_with(" /pipe"));
    }

    #[test]
    fn older_files_are_known_by_their_ctime() {
        assert!(listing(i128::MAX)[2].starts_with("3 t1"));
    }
}
