//! What the monitor and a worker say to each other. Both are the same program, so none of this has
//! a version. Descriptors go with a message in the order in which its comment names them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use coppice_api::Fault;
use coppice_machine::Shape;
use coppice_machine::arch::KvmState;
use coppice_snapshot::PageNumber;
use serde::{Deserialize, Serialize};

use crate::arch::{BootSource, Facts};
use crate::call::{Opening, Tell};
use crate::equipment::{Equipment, Restore, Update};
use crate::owner::{Condition, DiskChange, DiskId, Notice};
use crate::ram::PhaseTotals;

/// Every message on the control socket, to a worker.
#[derive(Serialize, Deserialize)]
pub struct Command<T> {
    /// A new worker would lose several time slices in finding that out.
    pub is_host_busy: bool,
    pub body: T,
}

/// What a worker's VM will be started with.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Boot,
    Resume,
}

/// The first message, with `/dev/kvm` and the window.
#[derive(Serialize, Deserialize)]
pub struct Build {
    pub facts: Arc<Facts>,
    pub shape: Shape,
    pub purpose: Purpose,
}

/// Its answer, with the worker's pidfd and perhaps its faults. It is the last that is trusted.
#[derive(Serialize, Deserialize)]
pub struct Built {
    pub pid: u32,
    /// The address at which each range of its guest's pages lies.
    pub regions: Vec<(usize, Range<u32>)>,
    pub has_faults: bool,
}

#[derive(Serialize, Deserialize)]
pub enum ToSpare<'a> {
    /// With the base.
    Prefault(Cow<'a, [PageNumber]>),
    /// With the base, unless it is prefaulted on that. The pages follow through the window. It has no
    /// answer, and a worker that fails ends.
    Preload(Box<Preload<'a>>),
    /// With the fittings', the RAM, the kernel, and any initrd.
    Boot(Fittings, BootSource),
    /// With the fittings', the base unless it is prefaulted on that, and any slab. The pages to copy follow through the window.
    Resume(Fittings, Box<Resume<'a>>),
}

#[derive(Serialize, Deserialize)]
pub struct Preload<'a> {
    pub is_prefaulted: bool,
    pub pages: Cow<'a, [PageNumber]>,
    pub kvm: Option<Cow<'a, KvmState>>,
}

/// With each TAP, any listener for vsock, and any shared image.
#[derive(Serialize, Deserialize)]
pub struct Fittings {
    pub equipment: Equipment,
    pub taps: Vec<String>,
    pub has_listener: bool,
    pub has_image: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Resume<'a> {
    pub is_prefaulted: bool,
    pub is_lazy: bool,
    pub slab_runs: Option<Cow<'a, [Range<u32>]>>,
    pub copy: Cow<'a, [PageNumber]>,
    pub restore: Restore<'a>,
    pub paused: bool,
}

#[derive(Serialize, Deserialize)]
pub enum ToGuest {
    /// It has no answer. [`ToPaused`] follows, and hears of any failure.
    Pause,
    /// The same after a freeze, but it is answered: with KVM's state, the devices', and the dirty pages,
    /// which follow through the window.
    PauseAndSave,
    /// A [`Target`] follows, which is worked out while the vCPUs stop. It is answered before they are
    /// restored, and a worker that fails at that ends.
    Revert,
    SetPaused(bool),
    Update(Update),
    Measure,
    ReleaseCleanPages,
    IsStalled,
    /// It has no answer, but a refusal is a notice.
    StartCall(Box<Opening>),
    /// It has no answer.
    Tell(Tell),
    GuestTime,
    Activity,
    BalloonReport,
    ConsoleInput(Vec<u8>),
    TakeCounters,
    Retire,
    /// It comes only after that.
    Footprint,
}

#[derive(Serialize, Deserialize)]
pub struct Target<'a> {
    /// The pages that differ from the last capture or revert: those that it has of its own, and those
    /// that are its base's.
    pub own: Vec<PageNumber>,
    pub base: Vec<PageNumber>,
    pub restore: Restore<'a>,
}

#[derive(Serialize, Deserialize)]
pub enum ToPaused {
    Dirty,
    /// These follow through the window, after an empty answer.
    Send(Vec<PageNumber>),
    /// It has no answer. After a capture it has the pages that had really changed.
    Release {
        captured: Option<Vec<PageNumber>>,
        stay_paused: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Answer<T> {
    /// A revert wants these pages of its target, through the window. Its real answer follows.
    Wants(Vec<PageNumber>),
    Done(Report, Result<T, Fault>),
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub condition: Condition,
    pub private_bytes: u64,
    /// Since the last report.
    pub phases: PhaseTotals,
}

/// From a worker, on the service socket. All but a notice is answered with a [`Served`].
#[derive(Serialize, Deserialize)]
pub enum ToOwner<'a> {
    Notice(Notice),
    ReadDisk {
        disk: DiskId,
        offset: u64,
        len: usize,
    },
    ChangeDisk(DiskId, #[serde(borrow)] DiskChange<'a>),
    /// Its answer has the link.
    OpenLink,
    /// Its answer has the socket.
    Dial(u32),
    /// It is answered in JSON.
    Metadata,
}

pub type Served<'a> = Result<&'a serde_bytes::Bytes, &'a str>;
