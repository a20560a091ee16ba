//! What a machine is made of. It is fixed at boot, and the same for all that descends from it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use coppice_devices::layout::MAX_VIRTIO;
use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Result};
use crate::kvm::CpuModel;

const MAX_VCPUS: u32 = 32;
const MEMORY_MIB: std::ops::RangeInclusive<u64> = 2..=1 << 20;
const MAX_DRIVES: usize = MAX_VIRTIO - 2;

/// The hardware of a machine to boot.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MachineConfig {
    /// From 1 to 32.
    pub vcpus: u32,
    /// From 2 MiB to 1 TiB.
    pub memory_mib: u64,
    /// Up to 16, in the order in which the guest finds them.
    pub drives: Vec<DriveConfig>,
    /// The guest's address, if it has a vsock device. Calls need one.
    pub vsock_cid: Option<u32>,
    /// Whether it has a virtio entropy device.
    pub rng: bool,
}

impl Default for MachineConfig {
    fn default() -> Self {
        Self { vcpus: 1, memory_mib: 128, drives: Vec::new(), vsock_cid: None, rng: false }
    }
}

/// A virtio block device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DriveConfig {
    /// Its name in errors, and its serial number in the guest.
    pub id: String,
    /// A file or block device.
    pub path: PathBuf,
    /// The guest cannot write it.
    pub read_only: bool,
    /// Writes go to an overlay in the snapshot tree, never to the file. A machine with a writable
    /// drive that lacks this cannot be checkpointed.
    pub copy_on_write: bool,
    /// The guest can ask for writes to be made durable.
    pub flush: bool,
}

impl DriveConfig {
    pub(crate) fn writes_through(&self) -> bool {
        !self.read_only && !self.copy_on_write
    }
}

impl MachineConfig {
    /// Fails if no such machine can be built. Booting checks this too.
    pub fn check(&self) -> Result<()> {
        let refuse = |why: String| Err(ErrorKind::BadRequest.because(why));
        let Self { vcpus, memory_mib, drives, vsock_cid, rng: _ } = self;
        if !(1..=MAX_VCPUS).contains(vcpus) {
            return refuse(format!("a machine has 1 to {MAX_VCPUS} vCPUs, not {vcpus}"));
        }
        if !MEMORY_MIB.contains(memory_mib) {
            let (least, most) = MEMORY_MIB.into_inner();
            return refuse(format!(
                "a machine has {least} to {most} MiB of memory, not {memory_mib}"
            ));
        }
        if let Some(cid @ (0..=2 | u32::MAX)) = vsock_cid {
            return refuse(format!("the vsock CID {cid} is reserved; a guest's is 3 or more"));
        }
        if drives.len() > MAX_DRIVES {
            return refuse(format!("a machine has at most {MAX_DRIVES} drives"));
        }
        let mut ids = HashSet::new();
        for drive in drives {
            if !ids.insert(&drive.id) {
                return refuse(format!("two drives are called {:?}", drive.id));
            }
            crate::drive::Drive::open_file(drive)?;
        }
        Ok(())
    }
}

/// All that a KVM VM is built for, before it has devices or contents.
#[derive(Clone, PartialEq)]
pub(crate) struct Shape {
    pub vcpus: u8,
    pub memory_mib: u64,
    pub cpu: Arc<CpuModel>,
}

impl Shape {
    pub fn memory_bytes(&self) -> u64 {
        self.memory_mib << 20
    }
}

/// A checked [`MachineConfig`], on a CPU.
pub(crate) struct Machine {
    pub shape: Shape,
    pub config: MachineConfig,
    /// The image that it was booted from.
    pub image: Option<String>,
}

impl Machine {
    pub fn new(
        config: MachineConfig,
        cpu: Arc<CpuModel>,
        image: Option<String>,
    ) -> Result<Arc<Self>> {
        config.check()?;
        let shape = Shape { vcpus: config.vcpus as u8, memory_mib: config.memory_mib, cpu };
        Ok(Arc::new(Self { shape, config, image }))
    }

    pub fn virtio_devices(&self) -> usize {
        let MachineConfig { drives, vsock_cid, rng, .. } = &self.config;
        drives.len() + usize::from(vsock_cid.is_some()) + usize::from(*rng)
    }

    /// Fails if a rollback could not take this machine's disks back with its memory.
    pub fn check_can_roll_back(&self) -> Result<()> {
        match self.config.drives.iter().find(|drive| drive.writes_through()) {
            None => Ok(()),
            Some(drive) => Err(ErrorKind::WrongState.because(format_args!(
                "the drive {:?} writes through to its file, which no rollback could undo; \
                 boot with copy_on_write set on it",
                drive.id
            ))),
        }
    }
}
