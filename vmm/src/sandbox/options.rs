//! What users say about the sandboxes and snapshots that they make.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use coppice_api::{FolderMount, LeaseId, OnExpiry, SandboxId, VolumeMount};
use coppice_machine::HostEndpoints;
use coppice_store::AutoSuspend;
use coppice_uplink::Policy;
use coppice_vm::Observer;

use crate::tags::Tags;

/// How a new sandbox behaves. A fork inherits only what says so.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Its name, labels and lifetime.
    pub tags: Tags,
    /// What becomes of it when its time to live has passed.
    pub on_expiry: OnExpiry,
    /// It is deleted when this [lease](crate::Lease) ends.
    pub lease: Option<LeaseId>,
    /// Set for every call and cell, over the image's. By default a fork has its parent's.
    pub env: Option<Arc<BTreeMap<String, String>>>,
    /// Where its calls and cells start: an absolute path, which is created. By default a fork has its
    /// parent's.
    pub cwd: Option<Arc<str>>,
    /// Where it may connect: by default nowhere, or for a fork where its parent may.
    pub network: Option<Policy>,
    /// The volumes that it writes or reads. A fork has private copies of its parent's, and no others.
    pub volumes: Vec<VolumeMount>,
    /// Folders of the host that it has read-only, as they are at its creation. A fork has its parent's.
    pub mounts: Vec<FolderMount>,
    /// The names of the secrets that it may use. A fork has its parent's.
    pub secrets: Arc<[String]>,
    /// It gets no VM until its first call.
    pub suspended: bool,
    /// The processes of its snapshot stay frozen, and only new calls run.
    pub frozen: bool,
    /// It is never written to the store, and so ends with the tenant. So do its forks.
    pub ephemeral: bool,
    /// When it may be suspended without being asked.
    pub auto_suspend: AutoSuspend,
    /// A Unix socket to create whenever it runs, for vsock connections as Firecracker has them.
    pub vsock_path: Option<PathBuf>,
    /// The name of a TAP for each network interface, by the interface's id. They are held open
    /// until it is deleted. An interface with none has its link down.
    pub taps: BTreeMap<String, String>,
    /// It runs in this process, even if the tenant has [workers](crate::Config::workers).
    pub in_process: bool,
    /// Hears its console and its end.
    pub observer: Option<Observer>,
    /// Its id, if that was needed ahead.
    pub(crate) id: Option<SandboxId>,
}

/// How to take a snapshot. [`Tags`] alone will do.
#[derive(Clone, Debug, Default)]
pub struct CheckpointOptions {
    /// Its name, labels and lifetime.
    pub tags: Tags,
    /// The target of the sandbox's default rollback stays what it was. With a rollback of the same
    /// kind, that makes a transaction of several calls.
    pub aside: bool,
}

/// Where to roll back to. An `Option<&str>` alone will do.
#[derive(Clone, Copy, Debug, Default)]
pub struct RollbackOptions<'a> {
    /// An id or a name. By default the snapshot that the sandbox last took or went to.
    pub snapshot: Option<&'a str>,
    /// The target of the sandbox's default rollback stays what it was.
    pub aside: bool,
}

impl Options {
    /// Takes the saved socket and TAPs where it has none of its own.
    pub(crate) fn fall_back_on(&mut self, HostEndpoints { vsock_path, mut taps }: HostEndpoints) {
        self.vsock_path = self.vsock_path.take().or(vsock_path);
        taps.append(&mut self.taps);
        self.taps = taps;
    }
}

impl From<Tags> for CheckpointOptions {
    fn from(tags: Tags) -> Self {
        Self { tags, aside: false }
    }
}

impl<'a> From<Option<&'a str>> for RollbackOptions<'a> {
    fn from(snapshot: Option<&'a str>) -> Self {
        Self { snapshot, aside: false }
    }
}
