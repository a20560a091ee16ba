//! All the host memory that a monitor costs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};

use crate::bench::read;

/// For the report.
pub const COUNTED: &str = "\
Memory is the PSS of the monitor and of all its processes, plus their memfds whether mapped or not,
their page tables, and the growth of the whole host's kernel memory (KVM's page tables, vmalloc and
unreclaimable slab), which other programs can disturb. Of the golden image's file, only the pages
that are mapped count.";

/// The host's kernel memory before a monitor starts.
pub struct Meter(u64);

impl Meter {
    pub fn start() -> Result<Self> {
        kernel().map(Self)
    }

    /// In bytes.
    pub fn read(&self, pid: u32) -> Result<u64> {
        let mut bytes = 0;
        let mut memfds = HashMap::new();
        for pid in family(pid)? {
            // A retired worker may be gone by now.
            let read = |name| read(format!("/proc/{pid}/{name}")).unwrap_or_default();
            bytes += mapped(&read("smaps")) + sum(&read("status"), &["VmPTE:"]);
            memfds.extend(memfds_of(pid));
        }
        Ok(bytes + memfds.values().sum::<u64>() + kernel()?.saturating_sub(self.0))
    }
}

/// A process and its descendants.
fn family(pid: u32) -> Result<Vec<u32>> {
    let with_parent = |entry: fs::DirEntry| {
        let status = read(entry.path().join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some((entry.file_name().to_str()?.parse().ok()?, parent.trim().parse().ok()?))
    };
    let all = fs::read_dir("/proc").context("cannot list processes")?.flatten();
    let parents: HashMap<u32, u32> = all.filter_map(with_parent).collect();
    let ancestry = |first| std::iter::successors(Some(first), |child| parents.get(child).copied());
    Ok(parents.keys().copied().filter(|&other| ancestry(other).any(|it| it == pid)).collect())
}

pub fn available() -> Result<u64> {
    Ok(sum(&read("/proc/meminfo")?, &["MemAvailable:"]))
}

fn kernel() -> Result<u64> {
    Ok(sum(&read("/proc/meminfo")?, &["SecPageTables:", "VmallocUsed:", "SUnreclaim:"]))
}

/// PSS, except that a memfd's own pages are left to [`memfds_of`]: only private copies count here.
fn mapped(smaps: &str) -> u64 {
    let mut field = "Pss:";
    let of_line = |line: &str| {
        let is_heading = line.split(' ').next().is_some_and(|range| range.contains('-'));
        if is_heading {
            field = if line.contains(" /memfd:") { "Anonymous:" } else { "Pss:" };
        }
        sum(line, &[field])
    };
    smaps.lines().map(of_line).sum()
}

/// By inode, the size of every memfd that is open or mapped. Only root can measure one that is no longer open.
fn memfds_of(pid: u32) -> HashMap<u64, u64> {
    let mut sizes = HashMap::new();
    for folder in ["fd", "map_files"] {
        for link in fs::read_dir(format!("/proc/{pid}/{folder}")).into_iter().flatten().flatten() {
            let link = link.path();
            // A link may be gone by now.
            let target = fs::read_link(&link).unwrap_or_default();
            if target.to_string_lossy().starts_with("/memfd:")
                && let Ok(file) = fs::metadata(link)
            {
                sizes.insert(file.ino(), file.blocks() * 512);
            }
        }
    }
    sizes
}

/// The bytes on the lines `FIELD N kB`.
fn sum(text: &str, fields: &[&str]) -> u64 {
    let kib = |line: &str| {
        let value = fields.iter().find_map(|field| line.strip_prefix(field))?;
        value.trim().strip_suffix(" kB")?.parse::<u64>().ok()
    };
    text.lines().filter_map(kib).sum::<u64>() * 1024
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_memfd_counts_once_though_it_is_open_twice_and_never_mapped() {
        let memfds = || memfds_of(std::process::id()).values().sum::<u64>();
        let before = memfds();
        let mut file = fs::File::from(memfd_create("pages", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(1 << 30).unwrap();
        file.write_all(&vec![1; 4 << 20]).unwrap();
        let _again = file.try_clone().unwrap();
        assert_eq!(memfds() - before, 4 << 20);
    }

    #[test]
    fn a_mapping_of_a_memfd_counts_only_its_private_copies() {
        let smaps = "1000-9000 rw-p 0 00:01 7  /memfd:pages (deleted)\nPss: 20 kB\nAnonymous: 4 kB\n\
                     a000-f000 rw-p 0 08:01 9  /golden\nPss: 9 kB\nPss_Dirty: 8 kB\nAnonymous: 8 kB\n";
        assert_eq!(mapped(smaps), 13 << 10);
    }
}
