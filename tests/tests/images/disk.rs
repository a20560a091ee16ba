//! Reads a disk with e2fsprogs, which shares no code with what wrote it.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::support::*;

pub struct Disk(pub PathBuf);

pub struct Entry {
    pub name: String,
    pub inode: u64,
    pub mode: u32,
    pub owner: (u32, u32),
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", "/usr/sbin:/sbin:/usr/bin").env("TZ", "UTC").stderr(Stdio::null());
    command
}

impl Disk {
    #[track_caller]
    pub fn checked(path: PathBuf) -> Self {
        // It exits with 0 even if it would have mended a count.
        let report = String::from_utf8(filter(tool("e2fsck").arg("-fn").arg(&path), b"")).unwrap();
        assert!(!report.contains("? no"), "{report}");
        Self(path)
    }

    pub fn debugfs(&self, request: &str) -> Command {
        let mut command = tool("debugfs");
        command.arg("-R").arg(request).arg(&self.0);
        command
    }

    pub fn ask(&self, request: &str) -> String {
        String::from_utf8_lossy(&filter(&mut self.debugfs(request), b"")).into()
    }

    pub fn read(&self, path: &str) -> Vec<u8> {
        filter(&mut self.debugfs(&format!("cat \"{path}\"")), b"")
    }

    pub fn text(&self, path: &str) -> String {
        String::from_utf8(self.read(path)).unwrap()
    }

    /// With `.` and `..`.
    pub fn list(&self, folder: &str) -> Vec<Entry> {
        let entry = |line: &str| {
            let [_, inode, mode, uid, gid, name, ..] = line.split('/').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let id =
                |id: &str| id.parse::<i64>().map(|id| u32::try_from(id & 0xffff_ffff).unwrap());
            Some(Entry {
                name: name.into(),
                inode: inode.parse().unwrap(),
                mode: u32::from_str_radix(mode, 8).unwrap(),
                owner: (id(uid).unwrap(), id(gid).unwrap()),
            })
        };
        self.ask(&format!("ls -p \"{folder}/\"")).lines().filter_map(entry).collect()
    }

    #[track_caller]
    pub fn entry(&self, path: &str) -> Entry {
        let (folder, name) = path.rsplit_once('/').unwrap();
        self.list(folder).into_iter().find(|entry| entry.name == name).expect(path)
    }

    /// Every path, with `/` after a folder, `@` after a symbolic link, and `=` and a file's text.
    pub fn tree(&self) -> String {
        let mut lines = Vec::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            let is_plain = |entry: &Entry| ![".", "..", "lost+found"].contains(&&*entry.name);
            for Entry { name, mode, .. } in self.list(&folder).into_iter().filter(is_plain) {
                let path = format!("{folder}/{name}");
                lines.push(match mode >> 12 {
                    0o04 => format!("{path}/"),
                    0o12 => format!("{path}@"),
                    _ => format!("{path}={}", self.text(&path)),
                });
                folders.extend((mode >> 12 == 0o04).then_some(path));
            }
        }
        lines.sort_unstable();
        lines.join(" ")
    }

    pub fn xattr(&self, path: &str, name: &str) -> Vec<u8> {
        let value = tempfile::NamedTempFile::new().unwrap();
        self.ask(&format!("ea_get -f \"{}\" {path} {name}", value.path().display()));
        std::fs::read(value).unwrap()
    }

    /// Asserts that `stat` says all of `facts`.
    #[track_caller]
    pub fn assert_stat(&self, path: &str, facts: &[&str]) {
        let said = self.ask(&format!("stat \"{path}\""));
        assert!(facts.iter().all(|fact| said.contains(fact)), "{facts:?} in {said}");
    }
}
