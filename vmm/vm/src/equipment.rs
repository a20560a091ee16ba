//! What a VM is given: its devices, a state to go on from, and changes while it runs.

use std::borrow::Cow;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use coppice_devices::{BalloonConfig, Limited, RateLimit};
use coppice_machine::MachineConfig;
use coppice_machine::arch::KvmState;
use serde::{Deserialize, Serialize};

use crate::host_resources::Identity;
use crate::owner::DiskInfo;

#[derive(Serialize, Deserialize)]
pub struct Equipment {
    pub config: MachineConfig,
    pub identity: Identity,
    /// For the drives that we serve ourselves.
    pub disks: Vec<DiskInfo>,
    pub has_network: bool,
    pub time_scale: u32,
}

/// The descriptors that go with that.
#[derive(Default)]
pub struct Endpoints {
    /// By the interface's id.
    pub taps: Vec<(String, OwnedFd)>,
    pub vsock: Option<UnixListener>,
    /// The file under its first drive, if it shares that. It can only be read.
    pub image: Option<File>,
}

/// All of a snapshot but its memory.
#[derive(Serialize, Deserialize)]
pub struct Restore<'a> {
    /// Higher than any before.
    pub timeline: u64,
    /// `None` for a spare that has been given it.
    pub kvm: Option<Cow<'a, KvmState>>,
    pub devices: Cow<'a, coppice_devices::State>,
    pub disks: Vec<DiskInfo>,
    /// Empty if they are as they were.
    pub limits: Vec<(Limited, RateLimit)>,
}

#[derive(Serialize, Deserialize)]
pub enum Update {
    Limit(Limited, RateLimit),
    /// Whether the guest may connect anywhere.
    Network(bool),
    Balloon(BalloonConfig),
    /// For the drive with this id.
    Disk(String, DiskInfo),
    CtrlAltDel,
}
