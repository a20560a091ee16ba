//! A checked configuration, on a CPU.

use std::sync::Arc;

use coppice_api::{ErrorKind, Result};
use coppice_snapshot::PAGE_SIZE;
use serde::{Deserialize, Serialize};

use crate::arch::CpuModel;
use crate::config::MachineConfig;

const LEAST_IMAGE_SLOT: u64 = 2 << 30;

/// All that a KVM VM is built for, before it has devices or contents.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// How many vCPUs it has.
    pub vcpus: u8,
    /// The size of its RAM.
    pub memory_mib: u64,
    /// Room for its [shared image](MachineConfig::shared_image_bytes), or 0. There are few sizes, so
    /// that a spare VM serves many images.
    pub image_slot_bytes: u64,
    /// What its guest sees of the CPU.
    pub cpu: Arc<CpuModel>,
}

impl Shape {
    /// The size of its RAM.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_mib << 20
    }

    /// The same in pages.
    pub fn pages(&self) -> u32 {
        (self.memory_bytes() / PAGE_SIZE as u64) as u32
    }
}

/// A checked [`MachineConfig`], on a CPU.
pub struct Machine {
    /// What its VMs are built for.
    pub shape: Shape,
    /// Its devices.
    pub config: MachineConfig,
    /// The image that it was booted from.
    pub image: Option<String>,
}

impl Machine {
    /// Fails if no such machine can be built.
    pub fn new(
        config: MachineConfig,
        cpu: Arc<CpuModel>,
        image: Option<String>,
    ) -> Result<Arc<Self>> {
        config.check()?;
        Self::described(config, cpu, image)
    }

    /// As [`Self::new`], without looking for its files.
    pub fn described(
        config: MachineConfig,
        cpu: Arc<CpuModel>,
        image: Option<String>,
    ) -> Result<Arc<Self>> {
        config.check_description()?;
        let image_slot_bytes = match config.shared_image_bytes {
            0 => 0,
            bytes => bytes.next_power_of_two().max(LEAST_IMAGE_SLOT),
        };
        let vcpus = config.vcpus as u8;
        let shape = Shape { vcpus, memory_mib: config.memory_mib, image_slot_bytes, cpu };
        Ok(Arc::new(Self { shape, config, image }))
    }

    /// The same machine, with other settings for the same devices.
    pub fn with(&self, config: MachineConfig) -> Arc<Self> {
        Arc::new(Self { shape: self.shape.clone(), config, image: self.image.clone() })
    }

    /// The same machine, after a change to its settings.
    pub fn changed(
        &self,
        change: impl FnOnce(&mut MachineConfig) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let mut config = self.config.clone();
        change(&mut config).map(|()| self.with(config))
    }

    /// Fails if another process has a part in it.
    pub fn check_can_be_saved(&self) -> Result<()> {
        match self.config.drives.iter().find(|drive| drive.vhost_user) {
            None => Ok(()),
            Some(drive) => Err(ErrorKind::WrongState.because(format_args!(
                "the drive {:?} is served over vhost-user, which no snapshot can hold",
                drive.id
            ))),
        }
    }

    /// Fails if a rollback could not take this machine's disks back with its memory.
    pub fn check_can_roll_back(&self) -> Result<()> {
        self.check_can_be_saved()?;
        match self.config.drives.iter().find(|drive| drive.writes_through()) {
            None => Ok(()),
            Some(drive) => Err(ErrorKind::WrongState.because(format_args!(
                "the drive {:?} writes through to its file, which no rollback could undo; \
                 boot with copy_on_write set on it, or with --cow-drives",
                drive.id
            ))),
        }
    }
}
