//! The store's size, and its budget.

use std::os::unix::fs::MetadataExt;

use coppice_api::{ErrorKind, Result, StoreUsage};

use crate::Store;
use crate::folder::{BASES, free_bytes};

/// How much of the budget a write may fill.
#[derive(Clone, Copy, Default)]
pub enum Room {
    /// Nine tenths, so that running sandboxes can still be written when no snapshot can.
    ForSnapshots,
    /// All of it.
    #[default]
    ForSandboxes,
    /// Any amount. At a shutdown, what is not kept is lost.
    Unlimited,
}

impl Store {
    fn budgeted_bytes(&self) -> u64 {
        self.bytes() + self.data_bytes()
    }

    /// By default, nine tenths of all that its layers could have of their disk.
    fn budget(&self, unlisted: u64) -> Result<u64> {
        let of_disk =
            || Ok((free_bytes(&self.folder)? + self.budgeted_bytes() + unlisted) / 10 * 9);
        self.config.max_bytes.map_or_else(of_disk, Ok)
    }

    /// Fails if it has no room left for snapshots.
    pub fn check_has_room(&self) -> Result<()> {
        self.check_room(1, Room::ForSnapshots)
    }

    /// Fails unless so many more bytes of layers, which are on its disk already, fit.
    pub(crate) fn check_room(&self, more: u64, room: Room) -> Result<()> {
        if more == 0 {
            return Ok(());
        }
        let budget = self.budget(more)?;
        let most = match room {
            Room::ForSnapshots => budget / 10 * 9,
            Room::ForSandboxes => budget,
            Room::Unlimited => u64::MAX,
        };
        if self.budgeted_bytes().saturating_add(more) <= most {
            return Ok(());
        }
        let more = more.div_ceil(1 << 20);
        Err(match self.config.max_bytes {
            Some(_) => ErrorKind::OverBudget.because(format_args!(
                "the store's budget of {} MiB has no room for {more} MiB more; delete snapshots or \
                 sandboxes, or raise it",
                budget >> 20
            )),
            None => ErrorKind::Host.because(format_args!(
                "no space left on the store's disk for {more} MiB more, beside what is kept free; \
                 delete snapshots, sandboxes or other files"
            )),
        })
    }

    /// What it takes of its disk.
    pub fn usage(&self) -> Result<StoreUsage> {
        let pins = self.pins()?;
        let files =
            pins.iter().filter_map(|digest| self.folder.path(BASES, digest).metadata().ok());
        let base_bytes =
            files.filter(|file| file.nlink() == 1).map(|file| file.blocks() * 512).sum();
        let layers = self.layers.lock().all.len();
        Ok(StoreUsage {
            layers,
            layer_bytes: self.bytes(),
            max_layer_bytes: self.budget(0)?,
            bases: pins.len(),
            base_bytes,
            data_bytes: self.data_bytes(),
            ..StoreUsage::default()
        })
    }
}
