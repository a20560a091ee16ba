//! The hostname and machine id, which differ between the forks of one snapshot.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use crate::{complain, files};

/// Ends our line in `/etc/hosts`. The other lines are the user's.
const OURS: &[u8] = b"# this sandbox\n";
const COPIES: &str = "/run/coppice-etc";
const LONGEST_HOSTS: u64 = 1 << 20;

/// What init last set, and the files that show it.
pub struct Identity {
    hostname: Option<String>,
    machine_id: Option<[u8; 16]>,
    hostname_file: Option<File>,
    hosts_file: Option<File>,
    machine_id_file: Option<File>,
}

impl Identity {
    pub fn mount() -> Self {
        let cover = |name, default| {
            let covered = cover_in_etc(name, default);
            covered
                .map_err(|error| complain(format_args!("cannot cover /etc/{name}: {error}")))
                .ok()
        };
        Self {
            hostname: None,
            machine_id: None,
            hostname_file: cover("hostname", ""),
            hosts_file: cover("hosts", "127.0.0.1 localhost\n::1 localhost\n"),
            machine_id_file: cover("machine-id", ""),
        }
    }

    /// Does nothing after a rollback within one sandbox, which is the common case.
    pub fn assume(&mut self, hostname: String, machine_id: [u8; 16]) -> Result<()> {
        if self.machine_id != Some(machine_id) {
            if let Some(file) = &self.machine_id_file {
                let text = format!("{}\n", files::hex(&machine_id));
                rewrite(file, text.as_bytes()).context("cannot write /etc/machine-id")?;
            }
            self.machine_id = Some(machine_id);
        }
        if self.hostname.as_ref() != Some(&hostname) {
            self.rename(&hostname)
                .with_context(|| format!("cannot set the hostname {hostname:?}"))?;
            self.hostname = Some(hostname);
        }
        Ok(())
    }

    fn rename(&self, hostname: &str) -> io::Result<()> {
        if !hostname.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        rustix::system::sethostname(hostname.as_bytes())?;
        if let Some(file) = &self.hostname_file {
            rewrite(file, format!("{hostname}\n").as_bytes())?;
        }
        if let Some(mut file) = self.hosts_file.as_ref() {
            let mut hosts = Vec::new();
            file.rewind()?;
            if file.take(LONGEST_HOSTS).read_to_end(&mut hosts)? as u64 == LONGEST_HOSTS {
                return Err(io::Error::other("/etc/hosts is too long to edit"));
            }
            rewrite(file, &hosts_naming(&hosts, hostname))?;
        }
        Ok(())
    }
}

/// As [`cover`], with what the image has there.
fn cover_in_etc(name: &str, default: &str) -> io::Result<File> {
    let contents = match files::read_regular(&Path::new("/etc").join(name), LONGEST_HOSTS) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read?,
    };
    cover(name, if contents.is_empty() { default.as_bytes() } else { &contents })
}

/// Mounts a file in RAM over one in `/etc`, so that changing it dirties no disk block. A symbolic
/// link is covered itself, since it may lead nowhere.
pub fn cover(name: &str, contents: &[u8]) -> io::Result<File> {
    let (original, copy) = (Path::new("/etc").join(name), Path::new(COPIES).join(name));
    if original.symlink_metadata().is_err() {
        fs::create_dir_all("/etc")?;
        fs::write(&original, "")?;
    }
    fs::create_dir_all(COPIES)?;
    let file = OpenOptions::new().read(true).write(true).create_new(true).open(&copy)?;
    rewrite(&file, contents)?;
    let tree =
        open_tree(CWD, &copy, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    move_mount(tree, "", CWD, &original, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    Ok(file)
}

fn rewrite(file: &File, contents: &[u8]) -> io::Result<()> {
    file.write_all_at(contents, 0)?;
    file.set_len(contents.len() as u64)
}

fn hosts_naming(hosts: &[u8], hostname: &str) -> Vec<u8> {
    let lines = hosts.split_inclusive(|&byte| byte == b'\n');
    let mut edited: Vec<u8> =
        lines.filter(|line| !line.ends_with(OURS)).flatten().copied().collect();
    if edited.last().is_some_and(|&byte| byte != b'\n') {
        edited.push(b'\n');
    }
    edited.extend(format!("127.0.1.1 {hostname} ").bytes());
    edited.extend(OURS);
    edited
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renaming_keeps_the_users_hosts() {
        let mut hosts = hosts_naming(b"::1 localhost\n", "old");
        hosts.extend(b"10.0.0.1 db");
        let expected = "::1 localhost\n10.0.0.1 db\n127.0.1.1 new # this sandbox\n";
        assert_eq!(hosts_naming(&hosts, "new"), expected.as_bytes());
    }
}
