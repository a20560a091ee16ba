//! A plain full copy of what a probe should hold.

use coppice_probe::pattern;

use crate::support::*;

#[derive(Clone)]
pub struct Model {
    /// The value with which each page of the arena was last dirtied.
    pages: Vec<Option<u64>>,
    sectors: Vec<u64>,
}

impl Model {
    /// For a sandbox that has changed nothing yet.
    pub fn new(sandbox: &Sandbox) -> Self {
        Self {
            pages: vec![None; ask(sandbox, "ram") as usize],
            sectors: (0..SECTORS).map(original_sector).collect(),
        }
    }

    pub fn dirty(&mut self, sandbox: &Sandbox, count: u64, places: u64, value: u64) {
        sandbox.run(&format!("dirty {count} {places} {value}"));
        for page in pattern::scatter(self.pages.len() as u64, places).take(count as usize) {
            self.pages[page as usize] = Some(value);
        }
    }

    pub fn write(&mut self, sandbox: &Sandbox, sector: u64, value: u64) {
        sandbox.run(&format!("write {sector} {value}"));
        self.sectors[sector as usize] = value;
    }

    /// Compares every word of the arena, as the guest reads it.
    #[track_caller]
    pub fn check_memory(&self, sandbox: &Sandbox) {
        let read = |page, word| match self.pages[page as usize] {
            Some(value) if pattern::is_dirtied(word) => pattern::dirtied(page, word, value),
            _ => 0,
        };
        let expected = pattern::sum(0..self.pages.len() as u64, read);
        assert_eq!(ask(sandbox, "sum"), expected, "the memory of {sandbox:?} is wrong");
    }

    /// Compares the first `count` sectors of the drive.
    #[track_caller]
    pub fn check_disk(&self, sandbox: &Sandbox, count: usize) {
        for (sector, &expected) in self.sectors.iter().enumerate().take(count) {
            assert_eq!(ask(sandbox, &format!("read {sector}")), expected, "sector {sector}");
        }
    }
}
