//! All that a sandbox can ask of its VM. Each method is one message, whose arguments and reply are
//! data and never a guard or a closure, so the VM can be in another process.
//!
//! A message that needs the guest to stand still fails if that takes too long, and changes nothing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use coppice_api::{LayerId, Moved, Result, Verification};
use coppice_devices::{BalloonConfig, BalloonReport, Limited, RateLimit};
use coppice_machine::arch::{CpuModel, CpuTemplate};
use coppice_machine::{Drive, Machine, Pools, Snapshot, VolumeCopy};
use coppice_snapshot::{Base, Placement};
use coppice_uplink::Policy;
use serde::{Deserialize, Serialize};

use crate::arch::BootSource;
use crate::call::{CallEnd, CallRequest, Finished};
use crate::cancel::CancelToken;
use crate::host_resources::HostResources;

/// Where VMs come from.
pub trait Hypervisor: Send + Sync {
    /// The CPU that guests booted here see.
    fn cpu(&self) -> &Arc<CpuModel>;

    /// The CPU for a guest that is booted under `template`, with two threads a core if `smt`.
    fn shape_cpu(&self, template: &CpuTemplate, smt: bool) -> Result<Arc<CpuModel>>;

    /// Fails, naming what is missing, unless a guest that was booted on `cpu` can go on here.
    fn check_can_run(&self, cpu: &CpuModel) -> Result<()>;

    /// Starts a kernel in a new VM.
    fn boot(
        &self,
        launch: Launch,
        machine: Arc<Machine>,
        source: &BootSource,
    ) -> Result<Box<dyn Vm>>;

    /// Goes on from a snapshot in a new VM.
    fn resume(&self, launch: Launch, resume: Resume) -> Result<Box<dyn Vm>>;

    /// The RAM that VMs share with no other, as of the last time that each was looked at.
    fn private_bytes(&self) -> u64;

    /// Waits a little for the VMs that have been stopped to give their memory back.
    fn wait_for_destruction(&self);

    /// Lets go of what it has kept for VMs that did not come.
    fn trim(&self);

    /// What it has done, for the metrics.
    fn statistics(&self) -> Statistics;
}

/// A VM that has a guest. It serves one sandbox, so nothing can carry over to another.
pub trait Vm: Send {
    /// What its guest is doing. This never waits.
    fn status(&self) -> VmStatus;

    /// What is left of it, if its worker has ended. It is then of no further use.
    fn loss(&self) -> Option<Loss>;

    /// Whether a device is in the middle of something slow, which most messages would wait for.
    fn is_stalled(&self) -> bool;

    /// Its last capture or revert, if its guest runs and has had nothing to do for its user since.
    fn unchanged_since(&self) -> Option<Arc<Snapshot>>;

    /// Whether its guest runs, and can reach nobody. Only a new call could tell what it is like.
    fn is_unobserved(&self) -> bool;

    /// Its machine, with every change so far.
    fn machine(&self) -> &Arc<Machine>;

    /// Turns what is dirty into a snapshot. If this fails, the guest goes on and nothing is lost.
    fn capture(&mut self, capture: Capture) -> Result<Captured>;

    /// Becomes `target` in place, unless that is not related to what it has run. Its calls end as
    /// rolled back. If this fails, the VM is of no further use.
    fn revert(&mut self, target: &Arc<Snapshot>) -> Result<Option<Moved>>;

    /// Holds the guest still, or lets it go on.
    fn set_paused(&mut self, paused: bool) -> Result<()>;

    /// Compares all of RAM and every disk with its last capture or revert.
    fn verify(&mut self) -> Result<Verification>;

    /// Whether it can take calls yet. Fails if the guest is not running.
    fn readiness(&self) -> Result<Readiness>;

    /// Hands a call to init. If it cannot, this fails or the call ends as not started.
    fn start_call(&mut self, request: CallRequest) -> Result<Box<dyn PendingCall>>;

    /// Whether calls have left processes running.
    fn activity(&mut self) -> Result<Activity>;

    /// Changes a device under the guest.
    fn change_device(&mut self, change: DeviceChange) -> Result<()>;

    /// What the guest has last told its balloon.
    fn balloon_report(&self) -> Result<BalloonReport>;

    /// A drive as it is at this moment.
    fn drive(&self, id: &str) -> Result<Drive>;

    /// Types on the serial console. Returns how many bytes the guest had room for.
    fn type_on_console(&self, bytes: &[u8]) -> Result<usize>;

    /// Adds what its devices have done to [`HostResources::counters`].
    fn collect_counters(&self);

    /// The RAM that it shares with no other VM.
    fn measure(&mut self) -> Result<u64>;

    /// What its disks hold beyond its last capture or revert.
    fn dirty_disk_bytes(&self) -> Result<u64>;

    /// Returns to the host the memory that its guest has freed, or that reverts have left equal to the
    /// base, if it has been `idle` for long enough and is not stalled.
    fn release_clean_pages(&mut self, idle: Duration) -> Result<()>;

    /// Ends the guest for good, and its calls with `end`.
    fn stop(self: Box<Self>, end: CallEnd);
}

/// A call that init has been given.
pub trait PendingCall: Send {
    /// Waits for its end, and brings that about if a limit is passed or `cancel` is cancelled.
    fn wait(self: Box<Self>, limits: WaitLimits, cancel: &CancelToken) -> Finished;
}

/// What every new VM needs.
pub struct Launch {
    /// Its sandbox's ties to the host.
    pub resources: Arc<HostResources>,
    /// Where its changed pages and blocks go.
    pub pools: Pools,
    /// More VMs of its shape are likely to be wanted.
    pub expect_more: bool,
    /// It runs in this process, even if others get workers.
    pub in_process: bool,
}

/// Where a new VM goes on from.
pub struct Resume {
    /// Its state.
    pub snapshot: Arc<Snapshot>,
    /// How to give it that snapshot's memory.
    pub placement: Placement,
    /// It starts out paused.
    pub paused: bool,
}

/// What a VM's guest is doing.
#[derive(Clone, Debug, Default)]
pub struct VmStatus {
    /// Why it cannot run until it is reverted.
    pub stop_reason: Option<String>,
    /// Its user has paused it.
    pub paused: bool,
    /// Its worker's process id.
    pub pid: Option<u32>,
}

/// The end of a worker that was not told to end.
pub struct Loss {
    /// What happened.
    pub reason: String,
    /// Its last capture or revert, and when that was. A guest that had stopped has none.
    pub last_state: Option<(Arc<Snapshot>, SystemTime)>,
    /// Its guest may have done something for its user since.
    pub has_worked: bool,
}

/// How to take a snapshot.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// The most bytes of pages to store.
    pub room: u64,
    /// What comes next.
    pub then: Then,
}

/// What follows a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    /// The guest goes on.
    GoOn,
    /// So it does, and a new VM starts from the snapshot at once.
    Fork,
    /// The guest takes no further step, which would be lost.
    End,
}

/// A new snapshot.
pub struct Captured {
    /// The snapshot.
    pub snapshot: Arc<Snapshot>,
    /// The VM's last capture or revert before it, unless there was none since its boot.
    pub since: Option<LayerId>,
    /// How many pages differ from that.
    pub pages: usize,
}

/// Whether a guest can take calls.
#[derive(Clone, Copy, Debug)]
pub enum Readiness {
    /// Its init has connected.
    Ready,
    /// Not yet. This clock runs only while the host lets the guest run, and must be read often.
    Booting(Duration),
}

/// Whether calls have left processes running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// They have not.
    Quiet,
    /// They have, or there is no init to ask.
    Busy,
    /// Init has been asked, and its answer will be given next time.
    Unknown,
}

/// A change to a running machine's devices.
pub enum DeviceChange {
    /// A new rate limit.
    Limit(Limited, RateLimit),
    /// Where the guest may connect.
    Network(Policy),
    /// The balloon's target, or the interval of its statistics.
    Balloon(BalloonConfig),
    /// Another file for the drive with this id.
    Drive(String, PathBuf),
    /// A disk for its first spare drive, and the volume that this is to be a writable copy of.
    Attach(Base, Option<VolumeCopy>),
    /// A press of Ctrl-Alt-Del.
    CtrlAltDel,
}

/// When to end a call that init has not. No time passes while the guest is paused.
#[derive(Clone, Copy, Debug)]
pub struct WaitLimits {
    /// How long a guest that gets to run may ignore us.
    pub silence: Duration,
    /// How long the call may take, by the clock.
    pub deadline: Option<Duration>,
}

/// What a hypervisor has done.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// The time spent in each phase of saving and restoring VMs.
    pub phases: Vec<(&'static str, Duration)>,
    /// The pages read in because a guest touched them.
    pub faulted_pages: u64,
    /// The pages read in ahead of that.
    pub prefetched_pages: u64,
    /// The VMs that are built ahead of need.
    pub spare_vms: usize,
    /// Those of them that are prefaulted.
    pub prefaulted_vms: usize,
}
