//! A whole machine at one moment, in memory and as files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use coppice_snapshot::file::{self, Paths};
use coppice_snapshot::{Base, Memory, Pool};
use serde::{Deserialize, Serialize};

use crate::drive::Drive;
use crate::error::{ErrorKind, Result};
use crate::kvm::{self, CpuModel, Host};
use crate::machine::{Machine, MachineConfig};
use crate::vm::Plugs;

/// Immutable, and shared by the tree and every sandbox that needs it.
pub struct Snapshot {
    pub machine: Arc<Machine>,
    pub memory: Memory,
    pub drives: Vec<Drive>,
    pub kvm: kvm::State,
    pub devices: coppice_devices::State,
}

/// How much an operation moved, or how much two snapshots differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Moved {
    /// 4 KiB pages of memory.
    pub pages: usize,
    /// 4 KiB blocks of disk.
    pub blocks: usize,
}

/// Where a tenant's changed pages and blocks live.
pub struct Pools {
    pub memory: Arc<Pool>,
    pub disk: Arc<Pool>,
}

/// The body of a state file. Generic only so that saving can borrow.
#[derive(Serialize, Deserialize)]
struct Saved<K, D> {
    machine: MachineConfig,
    cpu: Arc<CpuModel>,
    image: Option<String>,
    vsock_path: Option<PathBuf>,
    #[serde(default)]
    taps: BTreeMap<String, String>,
    kvm: K,
    devices: D,
}

impl Snapshot {
    /// Fails if a file under it has been changed.
    pub fn check(&self) -> Result<()> {
        let disks = self.drives.iter().filter_map(Drive::overlay).map(|disk| disk.base());
        Ok(disks.chain([self.memory.base()]).try_for_each(Base::check)?)
    }

    /// Whether both descend from one boot or one load, so that a VM can move between them in place.
    pub fn is_related(&self, other: &Self) -> bool {
        self.memory.shares_base(&other.memory)
    }

    /// How much of it is not shared with a related snapshot.
    pub fn difference(&self, other: &Self) -> Moved {
        let blocks = self.drives.iter().zip(&other.drives).map(|(a, b)| a.diff(b).len()).sum();
        Moved { pages: self.memory.diff(&other.memory).len(), blocks }
    }

    /// Writes it out, with the names of its sandbox's vsock socket and TAPs.
    pub fn save(&self, paths: Paths<'_>, Plugs { vsock_path, taps }: Plugs) -> Result<()> {
        self.check()?;
        let Machine { shape, config, image } = &*self.machine;
        let (machine, cpu, image) = (config.clone(), shape.cpu.clone(), image.clone());
        let saved =
            Saved { machine, cpu, image, vsock_path, taps, kvm: &self.kvm, devices: &self.devices };
        let disks: Vec<_> = self.drives.iter().filter_map(Drive::overlay).collect();
        Ok(file::save(paths, &saved, &self.memory, &disks)?)
    }

    /// Reads what [`Self::save`] wrote. The memory file is mapped, not read.
    pub fn load(paths: Paths<'_>, host: &Host, pools: &Pools) -> Result<(Self, Plugs)> {
        let (Saved { machine, cpu, image, vsock_path, taps, kvm, devices }, overlays) =
            file::load(paths.state)?;
        cpu.check_runs_on(&host.cpu)?;
        let machine = Machine::new(machine, cpu, image)?;

        let base = Base::open(paths.memory)?;
        let (found, expected) = (base.bytes(), machine.shape.memory_bytes());
        if found != expected {
            return Err(ErrorKind::BadRequest.because(format_args!(
                "the memory file {:?} has {found} bytes, and its snapshot has {expected}",
                paths.memory
            )));
        }
        let memory = Memory::new(base, pools.memory.clone())?;

        let drives = machine.config.drives.iter().map(|drive| Drive::open(drive, &pools.disk));
        let mut drives = drives.collect::<Result<Vec<_>>>()?;
        overlays
            .apply(&mut drives.iter_mut().filter_map(Drive::overlay_mut).collect::<Vec<_>>())?;
        let drives = drives.iter_mut().map(Drive::seal).collect();
        Ok((Self { machine, memory, drives, kvm, devices }, Plugs { vsock_path, taps }))
    }
}
