//! What a guest holds, and the commands that change it and read it back.

use coppice_probe::pattern;

use crate::support::*;

pub const SLOTS: usize = 6;
/// The probe's pages in each slot. The last makes a layer that is paged in, and is seldom chosen.
const PAGES: [usize; SLOTS] = [1, 3, 10, 30, 100, 1200];
const MEMORY_MIB: u64 = 16;
const ARENA_PAGES: u64 = (MEMORY_MIB - 2) * 256;

/// What was last written to each slot, in memory and on disk. Every write has a higher value than
/// any before it, so the highest tells a state from every other.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct State(pub [u64; SLOTS]);

impl State {
    pub fn last(self) -> u64 {
        self.0.into_iter().max().unwrap()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Guest {
    Probe,
    Linux,
}

impl Guest {
    pub fn monitor(self) -> Builder {
        if self == Self::Linux {
            return Vmm::linux();
        }
        let builder = Vmm::probe();
        let rootfs = builder.folder().join("drive.img");
        std::fs::write(&rootfs, [0; 8192]).unwrap();
        builder.image("default", json!({"kernel": binary("coppice-probe"), "rootfs": rootfs}))
    }

    pub fn memory_mib(self) -> u64 {
        if self == Self::Linux { 256 } else { MEMORY_MIB }
    }

    pub fn write(self, slot: usize, value: u64) -> String {
        match self {
            Self::Probe => format!("dirty {} {slot} {value}; write {slot} {value}", PAGES[slot]),
            Self::Linux => {
                format!("for f in /srv/last /srv/{slot} /dev/shm/{slot}; do echo {value} >$f; done")
            }
        }
    }

    /// A command whose first word is the last value, and which then shows the slot.
    pub fn read(self, slot: usize) -> String {
        match self {
            Self::Probe => format!("state; sum {} {slot}; read {slot}", PAGES[slot]),
            Self::Linux => format!(
                "for f in /srv/last /dev/shm/{slot} /srv/{slot}; do read v <$f || v=0; echo $v; done 2>&-"
            ),
        }
    }

    /// The last two lines of that.
    pub fn shown(self, State(values): State, slot: usize) -> [u64; 2] {
        if self == Self::Linux {
            return [values[slot]; 2];
        }
        let pages_of = |slot: usize| pattern::scatter(ARENA_PAGES, slot as u64).take(PAGES[slot]);
        let mut newest = vec![0; ARENA_PAGES as usize];
        for (slot, value) in values.into_iter().enumerate() {
            pages_of(slot)
                .for_each(|page| newest[page as usize] = value.max(newest[page as usize]));
        }
        let word = |page, word| match newest[page as usize] {
            value @ 1.. if pattern::is_dirtied(word) => pattern::dirtied(page, word, value),
            _ => 0,
        };
        [pattern::sum(pages_of(slot), word), values[slot]]
    }
}
