//! A VM as its driver sees it, whether it is in this process or in a worker. It is a [`Spare`]
//! first, then a [`Guest`], and last [`Retired`].

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use coppice_api::Result;
use coppice_devices::{BalloonReport, Counters, DeviceId};
use coppice_machine::arch::KvmState;
use coppice_snapshot::{Base, Memory, Page, PageNumber, Placement};

use crate::arch::BootFiles;
use crate::attendant::Attendant;
use crate::call::{Opening, Tell};
use crate::equipment::{Endpoints, Equipment, Restore, Update};
use crate::messages::Activity;
use crate::ram::Stored;

/// What a spare needs besides its contents.
pub struct Outfit {
    pub attendant: Arc<Attendant>,
    pub equipment: Equipment,
    pub endpoints: Endpoints,
}

/// A snapshot to go on from.
pub struct Start<'a> {
    pub memory: &'a Memory,
    pub placement: &'a Placement,
    /// The spare was prefaulted on this very base, and nothing is to be mapped over that.
    pub is_prefaulted: bool,
    pub restore: Restore<'a>,
    pub paused: bool,
}

/// What a spare is given of a snapshot ahead of its start.
pub struct Part<'a> {
    pub memory: &'a Memory,
    /// Ascending.
    pub pages: &'a [PageNumber],
    /// The spare is prefaulted on this very base.
    pub is_prefaulted: bool,
    /// Only with the last of the pages.
    pub kvm: Option<&'a KvmState>,
}

pub trait Spare: Send {
    /// Takes the faults of a guest on `base` that is expected to write these ascending pages.
    fn prefault(&mut self, base: &Base, pages: &[PageNumber]) -> Result<()>;

    /// Gives it part of a snapshot whose memory is not lazy. It then counts as prefaulted on that base.
    fn preload(&mut self, part: Part<'_>) -> Result<()>;

    /// Starts a kernel, in the zeros of the memfd `ram`.
    fn boot(self: Box<Self>, outfit: Outfit, ram: File, files: BootFiles)
    -> Result<Box<dyn Guest>>;

    fn resume(self: Box<Self>, outfit: Outfit, start: Start<'_>) -> Result<Box<dyn Guest>>;
}

pub trait Guest: Send {
    /// Its worker's.
    fn pid(&self) -> Option<u32>;

    fn bus(&self) -> Arc<dyn Bus>;

    /// Holds it still. If that is `to_save` it, init first freezes its users' processes, and
    /// [`Still::save`] must come next. A worker does all of that while its caller goes on.
    fn pause(&mut self, to_save: bool) -> Result<Box<dyn Still + '_>>;

    /// Goes from `since`, its last capture or revert, to `target`. Returns how many pages changed.
    fn revert(&mut self, since: &Memory, target: &Memory, restore: Restore<'_>) -> Result<usize>;

    fn set_paused(&mut self, paused: bool) -> Result<()>;

    fn update(&mut self, update: Update) -> Result<()>;

    /// The RAM that it shares with no other VM. This never waits for long.
    fn measure(&mut self) -> Result<u64>;

    /// Drops its copies of pages that are the base's in `since`, its last capture or revert.
    fn release_clean_pages(&mut self, since: &Memory) -> Result<()>;

    /// Ends the guest for good, and has `dispose` take what is left, with the devices' last
    /// counters. If a device is stuck, that may be later and on another thread.
    fn retire(self: Box<Self>, dispose: Dispose);
}

pub type Dispose = Box<dyn FnOnce(Box<dyn Retired>, Vec<(DeviceId, Counters)>) + Send>;

/// The part of a guest that its calls can use too.
pub trait Bus: Send + Sync {
    fn is_stalled(&self) -> bool;

    fn start_call(&self, opening: Opening) -> Result<()>;

    fn tell(&self, tell: Tell);

    /// A clock that runs only while the host lets the guest run. It must be read often. A worker
    /// may be too slow to say.
    fn guest_time(&self) -> Option<Duration>;

    fn activity(&self) -> Result<Activity>;

    fn balloon_report(&self) -> Result<BalloonReport>;

    fn console_input(&self, bytes: &[u8]) -> Result<usize>;

    fn take_counters(&self) -> Result<Vec<(DeviceId, Counters)>>;
}

/// A guest that stands still until this is dropped.
pub trait Still {
    /// All but its RAM and disks. One that was booted stops writing to its memfd.
    fn save(&mut self) -> Result<(KvmState, coppice_devices::State)>;

    /// After that: the pages in which RAM differs from `since`, ascending, in the pool of that. It stores
    /// at most `room` bytes. On failure the dirty pages stay dirty.
    fn store_dirty<'a>(&mut self, since: &'a Memory, room: u64) -> Result<Stored<'a>>;

    /// It is not to go on afterwards.
    fn stay_paused(&mut self);

    /// The pages that may have been written, ascending.
    fn dirty(&mut self) -> Result<Vec<PageNumber>>;

    fn read(
        &mut self,
        pages: Vec<PageNumber>,
        visit: &mut dyn FnMut(PageNumber, &Page),
    ) -> Result<()>;
}

/// Dropping it is slow, and gives its memory back.
pub trait Retired: Send {
    /// The ascending pages that its guest wrote over `base`, unless they are too many.
    fn footprint(&mut self, base: &Base) -> Option<Vec<PageNumber>>;
}
