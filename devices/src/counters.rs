//! What each device has done. No snapshot holds this, and no rollback takes it back.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// One of a machine's virtio devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceId {
    /// The drive with this id.
    Drive(String),
    /// The network interface with this id.
    Interface(String),
    /// The vsock device.
    Vsock,
    /// The entropy device.
    Entropy,
    /// The balloon.
    Balloon,
}

/// The work of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Reads of a drive, frames and packets received, entropy, and a balloon's deflations.
    pub to_guest: Flow,
    /// Writes to a drive, frames and packets sent, and memory given up to a balloon.
    pub from_guest: Flow,
    /// A drive's flushes.
    pub flushes: u64,
    /// How often a rate limit has held work back.
    pub throttled: u64,
    /// How often the guest has broken the device.
    pub failures: u64,
}

/// The work in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flow {
    /// The requests, frames or packets that were carried out.
    pub requests: u64,
    /// Their data.
    pub bytes: u64,
    /// Those that failed, or were dropped.
    pub errors: u64,
}

impl Flow {
    pub(crate) fn count(&mut self, bytes: usize) {
        self.requests += 1;
        self.bytes += bytes as u64;
    }
}

impl AddAssign for Flow {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.bytes += more.bytes;
        self.errors += more.errors;
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        self.to_guest += more.to_guest;
        self.from_guest += more.from_guest;
        self.flushes += more.flushes;
        self.throttled += more.throttled;
        self.failures += more.failures;
    }
}

impl std::fmt::Display for DeviceId {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Drive(id) => write!(out, "drive {id:?}"),
            Self::Interface(id) => write!(out, "network interface {id:?}"),
            Self::Vsock => out.write_str("vsock"),
            Self::Entropy => out.write_str("rng"),
            Self::Balloon => out.write_str("balloon"),
        }
    }
}
