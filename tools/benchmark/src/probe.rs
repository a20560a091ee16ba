//! The probe as the rows use it, and a model of its memory to check its answers against.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use coppice_probe::pattern::{self, ARENA_START, LAST_WORD, PAGE_SIZE};
use serde_json::{Value, json};

use crate::bench::Bench;
use crate::monitor::{Images, Sandbox, expect};
use crate::reload::{Reload, text};

/// The RAM of every guest, unless its row says otherwise.
pub const MEMORY_MIB: u64 = 512;
pub const ARENA_PAGES: u64 = arena_pages(MEMORY_MIB);
/// Pages in a MiB.
pub const MIB: u64 = 256;
/// The name of the usual image.
pub const PROBE: &str = "probe";

pub const fn arena_pages(memory_mib: u64) -> u64 {
    memory_mib * MIB - ARENA_START / PAGE_SIZE
}

/// The probe, with all of its RAM touched.
pub fn image(bench: &Bench, memory_mib: u64) -> Result<Value> {
    let kernel = bench.program("coppice-probe");
    Ok(json!({"kernel": text(&kernel)?, "memory_mib": memory_mib, "warm": [["fill"]]}))
}

pub fn images(bench: &Bench) -> Result<Images<'_>> {
    Images::new(bench, &[(PROBE, image(bench, MEMORY_MIB)?)])
}

/// The same guest for the baseline, and its answer to [`BRIEF_STATE`].
pub fn reload(bench: &Bench) -> Result<(Reload<'_>, String)> {
    reload_with(bench, None)
}

/// The same with an initrd, which the arena stops short of.
pub fn reload_with<'a>(bench: &'a Bench, initrd: Option<&Path>) -> Result<(Reload<'a>, String)> {
    let kernel = bench.program("coppice-probe");
    let initrd_bytes = initrd.map(Path::metadata).transpose()?.map_or(0, |file| file.len());
    let arena_pages = ARENA_PAGES - initrd_bytes.div_ceil(PAGE_SIZE);
    let machine = [
        ("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": MEMORY_MIB})),
        ("/boot-source", json!({"kernel_image_path": text(&kernel)?, "initrd_path": initrd})),
    ];
    Reload::new(bench, &machine, "\n", |console| {
        expect("fill", &console.ask("fill")?, &arena_pages.to_string())?;
        let state = console.ask(BRIEF_STATE)?;
        ensure!(state.parse::<u16>().is_ok(), "the probe said {state:?}");
        Ok(state)
    })
}

/// `state`, in the fewest bytes.
pub const BRIEF_STATE: &str = "?";

/// One `dirty` command.
#[derive(Clone, Copy)]
pub struct Change {
    pub count: u64,
    pub places: u64,
    pub value: u64,
}

impl Change {
    /// A change whose pages and contents are unlike those of any other `round`.
    pub fn new(count: u64, round: u64) -> Self {
        Self { count, places: round, value: round + 1 }
    }

    pub fn pages(self, arena_pages: u64) -> impl Iterator<Item = u64> {
        pattern::scatter(arena_pages, self.places).take(self.count as usize)
    }

    pub fn command(self) -> String {
        format!("dirty {} {} {}", self.count, self.places, self.value)
    }
}

/// What a probe's arena holds.
pub struct Model {
    pages: u64,
    /// The last value of each page that has changed since `fill`.
    values: HashMap<u64, u64>,
}

impl Model {
    pub fn filled(memory_mib: u64) -> Self {
        Self { pages: arena_pages(memory_mib), values: HashMap::new() }
    }

    /// What the change answers. That covers a word of every page, so it shows a missed rollback.
    pub fn answer(&self, change: Change) -> String {
        let old = change.pages(self.pages).map(|page| self.read(page, LAST_WORD));
        old.fold(0, u64::wrapping_add).to_string()
    }

    /// Has the guest make a change that is going to be rolled back.
    pub fn try_out(&self, sandbox: &Sandbox, change: Change) -> Result<()> {
        sandbox.expect(&change.command(), &self.answer(change))
    }

    /// Has the guest make a change that stays.
    pub fn apply(&mut self, sandbox: &Sandbox, change: Change) -> Result<()> {
        self.try_out(sandbox, change)?;
        self.record(change);
        Ok(())
    }

    pub fn record(&mut self, change: Change) {
        self.values.extend(change.pages(self.pages).map(|page| (page, change.value)));
    }

    /// Checks every word of the change's pages.
    pub fn check(&self, sandbox: &Sandbox, change: Change) -> Result<()> {
        let sum = pattern::sum(change.pages(self.pages), |page, word| self.read(page, word));
        sandbox.expect(&format!("sum {} {}", change.count, change.places), &sum.to_string())
    }

    /// Checks every word of the arena.
    pub fn check_all(&self, sandbox: &Sandbox) -> Result<()> {
        self.check(sandbox, Change::new(self.pages, 0))
    }

    fn read(&self, page: u64, word: u64) -> u64 {
        match pattern::is_dirtied(word).then(|| self.values.get(&page)).flatten() {
            Some(&value) => pattern::dirtied(page, word, value),
            None => pattern::filled(page, word),
        }
    }
}
