//! The hostname and machine id, which differ between the forks of one snapshot.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

use crate::{complain, etc, files};

/// Ends our line in `/etc/hosts`. The other lines are the user's.
const OURS: &[u8] = b"# this sandbox\n";
const LONGEST_HOSTS: u64 = 1 << 20;

/// What init last set.
pub struct Identity {
    hostname: Option<String>,
    machine_id: Option<[u8; 16]>,
}

impl Identity {
    pub fn set_up() -> Self {
        let localhost = "127.0.0.1 localhost\n::1 localhost\n";
        for (name, default) in [("hostname", ""), ("hosts", localhost), ("machine-id", "")] {
            let or_default = |old: Vec<u8>| if old.is_empty() { default.into() } else { old };
            if let Err(error) = etc::keep_in_ram(name, or_default) {
                complain(format_args!("cannot keep /etc/{name} in RAM: {error}"));
            }
        }
        Self { hostname: None, machine_id: None }
    }

    /// Does nothing after a rollback within one sandbox, which is the common case.
    pub fn assume(&mut self, hostname: String, machine_id: [u8; 16]) -> Result<()> {
        if self.machine_id != Some(machine_id) {
            let text = format!("{}\n", files::hex(&machine_id));
            rewrite("/etc/machine-id", text.as_bytes()).context("cannot write /etc/machine-id")?;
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
        rewrite("/etc/hostname", format!("{hostname}\n").as_bytes())?;
        match coppice_archive::read_regular(Path::new("/etc/hosts"), LONGEST_HOSTS) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
            Ok(hosts) if hosts.len() as u64 == LONGEST_HOSTS => {
                Err(io::Error::other("/etc/hosts is too long to edit"))
            }
            Ok(hosts) => rewrite("/etc/hosts", &hosts_naming(&hosts, hostname)),
        }
    }
}

/// A call may have put anything in the file's place, or removed it.
fn rewrite(path: &str, contents: &[u8]) -> io::Result<()> {
    if !Path::new(path).is_file() {
        return Ok(());
    }
    let file = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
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
