//! What users say about the sandboxes and snapshots that they make.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_snapshot::{LeaseId, SandboxId, SnapshotId};

use crate::NetworkPolicy;
use crate::error::{ErrorKind, Result};
use crate::vm::{HostEndpoints, Observer};

const MAX_NAME: usize = 63;
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 4096;

/// The name, labels and lifetime of a sandbox or snapshot.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tags {
    /// Usable wherever its id is. A named snapshot stays until it is deleted, and each sandbox has
    /// names of its own for those.
    pub name: Option<String>,
    /// Up to 64, of 4 KiB in all. Coppice only keeps them.
    pub labels: BTreeMap<String, String>,
    /// It is deleted this long after it was made.
    pub ttl: Option<Duration>,
    /// A checkpoint stays at least as long as this [lease](crate::Lease), whatever its sandbox does.
    pub lease: Option<LeaseId>,
}

/// How a new sandbox behaves. A fork inherits only what says so.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Its name, labels and lifetime.
    pub tags: Tags,
    /// It is deleted when this [lease](crate::Lease) ends.
    pub lease: Option<LeaseId>,
    /// Set for every call and cell, over the image's. By default a fork has its parent's.
    pub env: Option<Arc<BTreeMap<String, String>>>,
    /// Where it may connect: by default nowhere, or for a fork where its parent may.
    pub network: Option<NetworkPolicy>,
    /// It gets no VM until its first call.
    pub suspended: bool,
    /// The processes of its snapshot stay frozen, and only new calls run.
    pub frozen: bool,
    /// When it may be suspended without being asked.
    pub auto_suspend: AutoSuspend,
    /// A Unix socket to create whenever it runs, for vsock connections as Firecracker has them.
    pub vsock_path: Option<PathBuf>,
    /// The name of a TAP for each network interface, by the interface's id. They are held open
    /// until it is deleted. An interface with none has its link down.
    pub taps: BTreeMap<String, String>,
    /// Hears its console and its end.
    pub observer: Option<Observer>,
}

/// When a sandbox with no call under way is suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum AutoSuspend {
    /// When another needs its place; and after the idle time, unless calls left processes running.
    #[default]
    WhenQuiet,
    /// When another needs its place, and after the idle time.
    EvenWhenBusy,
    /// Only on request.
    Never,
}

impl Options {
    /// Fails if the TAP cannot be opened now.
    pub fn check_tap(name: &str) -> Result<()> {
        crate::vm::Tap::open(name).map(drop)
    }

    /// Takes the saved socket and TAPs where it has none of its own.
    pub(crate) fn fall_back_on(&mut self, HostEndpoints { vsock_path, mut taps }: HostEndpoints) {
        self.vsock_path = self.vsock_path.take().or(vsock_path);
        taps.append(&mut self.taps);
        self.taps = taps;
    }
}

impl Tags {
    /// Just a name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(name) = &self.name {
            check_name(name)?;
        }
        let bytes: usize = self.labels.iter().map(|(key, value)| key.len() + value.len()).sum();
        if self.labels.len() > MAX_LABELS || bytes > MAX_LABEL_BYTES {
            return Err(ErrorKind::BadRequest.because(format_args!(
                "there can be at most {MAX_LABELS} labels, of {MAX_LABEL_BYTES} bytes in all"
            )));
        }
        Ok(())
    }

    /// When it ends, if it is made now. A lifetime too long to count never does.
    pub(crate) fn expiry(&self) -> Option<Instant> {
        Instant::now().checked_add(self.ttl?)
    }
}

/// A name is safe as a file name and in a URL, and cannot be taken for an id.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let valid = name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && !name.starts_with(SandboxId::PREFIX)
        && !name.starts_with(SnapshotId::PREFIX);
    if valid {
        return Ok(());
    }
    let shown: String = name.chars().take(2 * MAX_NAME).collect();
    Err(ErrorKind::BadRequest.because(format_args!(
        "{shown:?} cannot be a name: use up to {MAX_NAME} letters, digits, '_', '.' and '-', \
         starting with a letter or digit, and not with \"sb-\" or \"sn-\""
    )))
}

pub(crate) fn millis_until(expiry: Option<Instant>) -> Option<u64> {
    let left = expiry?.saturating_duration_since(Instant::now());
    Some(left.as_millis().try_into().unwrap_or(u64::MAX))
}
