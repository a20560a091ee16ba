//! Recording what a real Linux call writes, for the probe to replay.
//!
//! A new sandbox has its own copy of exactly those pages that it has written. So its worker's page
//! map says which they are, and the golden file says which of their cache lines have changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coppice_client::folders;
use coppice_probe::pattern::PAGE_SIZE;
use coppice_probe::trace::Write;

use crate::bench::{Bench, read};
use crate::image::{self, Image, LINUX};
use crate::lab;
use crate::probe::ARENA_PAGES;
use crate::report::Guest;

/// The most pages in a trace. The file takes as much from the top of the probe's arena.
const MAX_WRITES: u64 = 16 << 10;
const LINE_BYTES: usize = 64;

/// A call to record.
#[derive(Clone, Copy)]
pub struct Call {
    name: &'static str,
    pub command: &'static str,
}

pub const PYTHON: Call = Call { name: "python", command: "python3 -c pass" };
pub const GCC: Call =
    Call { name: "gcc", command: "echo 'int main(void) {}' | gcc -x c -o /tmp/empty -" };

pub struct Trace {
    pub path: PathBuf,
    pub writes: Vec<Write>,
}

impl Trace {
    /// From the cache, after recording it if the image is new.
    pub fn of(bench: &Bench, call: Call) -> Result<Self> {
        lab::prepare(bench, Guest::Linux)?;
        let path = path_of(call)?;
        if !path.exists() {
            record_all(bench)?;
        }
        let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let writes = bytes.as_chunks().0.iter().copied().map(Write::from_bytes).collect();
        Ok(Self { path, writes })
    }
}

/// The folders of the image's files are named after their contents.
fn path_of(call: Call) -> Result<PathBuf> {
    let Image { kernel, initrd, rootfs, .. } = Image::read()?;
    let files = [Some(kernel), initrd, Some(rootfs)].into_iter().flatten();
    let names = files.filter_map(|file| Some(file.parent()?.file_name()?.to_str()?.to_owned()));
    let image = names.collect::<Vec<_>>().join("-");
    Ok(folders::cache()?.join("traces").join(image).join(call.name))
}

pub fn record_all(bench: &Bench) -> Result<()> {
    if lab::is_needed_for(bench, Guest::Linux)? {
        return lab::record(bench);
    }
    for call in [PYTHON, GCC] {
        let writes = record(bench, call).with_context(|| format!("cannot record {}", call.name))?;
        let changed = writes.iter().filter(|write| write.lines != 0).count();
        let lines: u32 = writes.iter().map(|write| write.lines.count_ones()).sum();
        eprintln!(
            "bench: `{}` writes {} pages, and changes {lines} cache lines in {changed} of them",
            call.command,
            writes.len()
        );
        let path = path_of(call)?;
        let folder = path.parent().context("the cache has no folder")?;
        fs::create_dir_all(folder)?;
        let file = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&file, writes.into_iter().flat_map(Write::to_bytes).collect::<Vec<_>>())?;
        file.persist(&path)?;
    }
    Ok(())
}

/// In a monitor of its own, whose spare VMs have no copies of pages yet.
fn record(bench: &Bench, call: Call) -> Result<Vec<Write>> {
    let monitor = image::images(bench)?.serve()?;
    let sandbox = monitor.create(LINUX)?;
    sandbox.run(call.command)?;
    let process = PathBuf::from(format!("/proc/{}", sandbox.pid()?));
    let ram = Ram::find(&read(process.join("maps"))?).context("its worker maps no golden file")?;
    let page_map = File::open(process.join("pagemap"))?;
    let memory = File::open(process.join("mem"))?;
    let golden = File::open(&ram.golden)?;

    let mut entries = vec![[0; 8]; ram.pages as usize];
    page_map.read_exact_at(entries.as_flattened_mut(), ram.address / PAGE_SIZE * 8)?;
    let mut writes = BTreeMap::<u64, u64>::new();
    for (page, _) in (0..).zip(entries).filter(|(_, entry)| is_own(u64::from_le_bytes(*entry))) {
        let mut old = [0; PAGE_SIZE as usize];
        let mut new = old;
        golden.read_exact_at(&mut old, page * PAGE_SIZE)?;
        memory.read_exact_at(&mut new, ram.address + page * PAGE_SIZE)?;
        // The probe lives in the first pages, and the trace in the last.
        let page = page % (ARENA_PAGES - MAX_WRITES * Write::BYTES / PAGE_SIZE);
        *writes.entry(page).or_default() |= changed_lines(&old, &new);
    }
    ensure!(writes.len() as u64 <= MAX_WRITES, "it writes {} pages", writes.len());
    Ok(writes.into_iter().map(|(page, lines)| Write { page, lines }).collect())
}

/// Whether an entry of a page map is of a page that is in memory, and not a file's.
fn is_own(entry: u64) -> bool {
    const PRESENT: u64 = 1 << 63;
    const OF_A_FILE: u64 = 1 << 61;
    entry & (PRESENT | OF_A_FILE) == PRESENT
}

fn changed_lines(old: &[u8], new: &[u8]) -> u64 {
    let lines = old.chunks(LINE_BYTES).zip(new.chunks(LINE_BYTES));
    lines.enumerate().map(|(line, (old, new))| u64::from(old != new) << line).sum()
}

/// Where a worker has its guest's RAM.
struct Ram {
    address: u64,
    pages: u64,
    golden: PathBuf,
}

impl Ram {
    fn find(maps: &str) -> Option<Self> {
        let line =
            maps.lines().find(|line| line.contains(" rw-p ") && line.ends_with(".memory"))?;
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let address = u64::from_str_radix(start, 16).ok()?;
        let pages = (u64::from_str_radix(end, 16).ok()? - address) / PAGE_SIZE;
        Some(Self { address, pages, golden: line[line.find('/')?..].into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_changed_line_has_its_bit() {
        let old = [0; PAGE_SIZE as usize];
        let mut new = old;
        assert_eq!(changed_lines(&old, &new), 0);
        for byte in [63, 64, 65, 4095] {
            new[byte] = 1;
        }
        assert_eq!(changed_lines(&old, &new), 1 << 63 | 0b11);
    }
}
