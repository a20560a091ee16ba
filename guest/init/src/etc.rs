//! The files of `/etc` that init writes. They are in RAM, so that a fork dirties no disk block.
//!
//! Each is a link into a folder with a tmpfs on it, so a call can replace it as it can any file.
//! Under the mount lies what the image had, to which the link leads wherever else the disk is used.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree};

const NAMES: [&str; 4] = ["hostname", "hosts", "machine-id", "resolv.conf"];
const FOLDER: &str = ".coppice";
/// Where the files are if the root is read-only.
const ELSEWHERE: &str = "/run/coppice-etc";
const LONGEST: u64 = 1 << 20;

/// Makes the links, and mounts their folder with a copy of what it held.
pub fn set_up() -> io::Result<()> {
    if is_read_only() {
        return fs::create_dir(ELSEWHERE);
    }
    let folder = Path::new("/etc").join(FOLDER);
    fs::create_dir_all(&folder)?;
    let mut originals = Vec::new();
    for name in NAMES {
        let path = Path::new("/etc").join(name);
        let target = Path::new(FOLDER).join(name);
        let contents = read(&path)?;
        if path.read_link().ok().as_ref() != Some(&target) {
            fs::write(folder.join(name), &contents)?;
            let _ = fs::remove_file(&path);
            symlink(target, &path)?;
        }
        originals.push((name, contents));
    }
    mount("tmpfs", &folder, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755,size=8m")?;
    originals.into_iter().try_for_each(|(name, contents)| fs::write(folder.join(name), contents))
}

/// Gives `/etc/NAME` the contents that `change` makes of the image's.
pub fn keep_in_ram(name: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) -> io::Result<()> {
    let path = Path::new("/etc").join(name);
    let contents = change(read(&path)?);
    if !is_read_only() {
        return fs::write(path, contents);
    }
    // No link can be made, and nothing could replace the file anyway.
    let copy = Path::new(ELSEWHERE).join(name);
    fs::write(&copy, contents)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = open_tree(CWD, &copy, flags)?;
    Ok(move_mount(tree, "", CWD, &path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn is_read_only() -> bool {
    let root = rustix::fs::statvfs("/");
    root.is_ok_and(|root| root.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    match coppice_archive::read_regular(path, LONGEST) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read,
    }
}
