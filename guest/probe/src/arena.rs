//! The RAM that commands play with, as one run of pages.

use core::ops::Range;

use coppice_probe::pattern::{ARENA_START, PAGE_SIZE, PAGE_WORDS};

use crate::cpu::{self, MAPPED};

const HIGH_START: u64 = 1 << 32;

pub struct Arena {
    /// Where RAM below the hole ends.
    pub low_end: u64,
    /// Where RAM above the hole ends, or 0.
    pub high_end: u64,
    /// Where the initrd is. The arena stops short of it.
    pub initrd: Range<u64>,
}

impl Arena {
    /// Reads the memory map in Linux's `boot_params`.
    pub fn new(boot_params: u64) -> Self {
        const E820_COUNT: u64 = 0x1e8;
        const E820_TABLE: u64 = 0x2d0;
        const INITRD_START: u64 = 0x218;
        const INITRD_BYTES: u64 = 0x21c;
        const USABLE: u64 = 1;
        let mut low_end = 0;
        let mut high_end = 0;
        for index in 0..u64::from(cpu::load::<u8>(boot_params + E820_COUNT)) {
            // Entries are packed, so their 64-bit fields are read in halves.
            let half = |n: u64| cpu::load::<u32>(boot_params + E820_TABLE + 20 * index + 4 * n);
            let [start, len] = [0, 2].map(|n| u64::from(half(n)) | u64::from(half(n + 1)) << 32);
            match (u64::from(half(4)), start) {
                (USABLE, ..=ARENA_START) => low_end = low_end.max(start + len),
                (USABLE, HIGH_START) => high_end = MAPPED.min(start + len),
                _ => {}
            }
        }
        let field = |offset| u64::from(cpu::load::<u32>(boot_params + offset));
        let initrd = field(INITRD_START)..field(INITRD_START) + field(INITRD_BYTES);
        if !initrd.is_empty() {
            low_end = initrd.start;
        }
        assert!(low_end > ARENA_START, "no RAM above 2 MiB");
        Self { low_end, high_end, initrd }
    }

    pub fn pages(&self) -> u64 {
        self.low_pages() + self.high_end.saturating_sub(HIGH_START) / PAGE_SIZE
    }

    pub fn is_ram(&self, address: u64) -> bool {
        address < self.low_end || (HIGH_START..self.high_end).contains(&address)
    }

    pub fn read(&self, page: u64, word: u64) -> u64 {
        cpu::load(self.address(page, word))
    }

    pub fn write(&self, page: u64, word: u64, value: u64) {
        // SAFETY: aligned, and the linker keeps the probe below the arena.
        unsafe { cpu::store(self.address(page, word), value) }
    }

    fn low_pages(&self) -> u64 {
        (self.low_end - ARENA_START) / PAGE_SIZE
    }

    fn address(&self, page: u64, word: u64) -> u64 {
        assert!(page < self.pages() && word < PAGE_WORDS);
        match page.checked_sub(self.low_pages()) {
            None => ARENA_START + page * PAGE_SIZE + word * 8,
            Some(page) => HIGH_START + page * PAGE_SIZE + word * 8,
        }
    }
}
