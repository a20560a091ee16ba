//! A whole machine at one moment, in memory and as files.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_snapshot::file::{self, Paths};
use coppice_snapshot::{Base, Memory, Pool};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::drive::Drive;
use crate::error::{ErrorKind, Result, host};
use crate::kvm::{self, CpuModel, Host};
use crate::machine::{DriveConfig, Machine, MachineConfig};
use crate::store::LayerId;
use crate::vm::Plugs;

/// Immutable, and shared by the tree and every sandbox that needs it.
pub struct Snapshot {
    pub id: LayerId,
    /// The first snapshot over its base of memory, unless this is that one. The store writes a
    /// snapshot whose parent has gone as a delta over that.
    pub origin: Option<Arc<Snapshot>>,
    pub machine: Arc<Machine>,
    pub memory: Memory,
    pub drives: Vec<Drive>,
    pub kvm: kvm::State,
    pub devices: coppice_devices::State,
}

/// How much an operation moved, or how much two snapshots differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
pub struct Saved<K, D> {
    machine: MachineConfig,
    cpu: Arc<CpuModel>,
    image: Option<String>,
    vsock_path: Option<PathBuf>,
    #[serde(default)]
    taps: BTreeMap<String, String>,
    /// For each copy-on-write drive, a fingerprint of its file.
    bases: Vec<String>,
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

    /// Whether its memory and every drive lie over the same files as `other`'s.
    pub fn shares_bases(&self, other: &Self) -> bool {
        let base = |drive: &Drive| drive.overlay().map(|disk| std::ptr::from_ref(disk.base()));
        self.is_related(other) && self.drives.iter().map(base).eq(other.drives.iter().map(base))
    }

    /// The origin of the snapshots that descend from this one.
    pub fn origin(self: &Arc<Self>) -> Arc<Self> {
        self.origin.as_ref().unwrap_or(self).clone()
    }

    /// How much of it is not shared with `other`, if they are related.
    pub fn difference(&self, other: &Self) -> Option<Moved> {
        self.is_related(other).then(|| Moved {
            pages: self.memory.diff(&other.memory).len(),
            blocks: self.blocks_unlike(other),
        })
    }

    pub fn blocks_unlike(&self, other: &Self) -> usize {
        self.drives.iter().zip(&other.drives).map(|(a, b)| a.diff(b).len()).sum()
    }

    /// Writes it out, with the names of its sandbox's vsock socket and TAPs. With `since`, the
    /// memory file has only the pages that differ from that.
    pub fn save(
        &self,
        paths: Paths<'_>,
        since: Option<&Memory>,
        Plugs { vsock_path, taps }: Plugs,
    ) -> Result<()> {
        self.check()?;
        let Machine { shape, config, image } = &*self.machine;
        let (machine, cpu, image) = (config.clone(), shape.cpu.clone(), image.clone());
        let bases = fingerprints(config, &self.drives)
            .map(|(_, fingerprint)| fingerprint)
            .collect::<Result<_>>()?;
        let saved = Saved {
            machine,
            cpu,
            image,
            vsock_path,
            taps,
            bases,
            kvm: &self.kvm,
            devices: &self.devices,
        };
        let disks: Vec<_> = self.drives.iter().filter_map(Drive::overlay).collect();
        Ok(file::save(paths, &saved, &self.memory, since, &disks)?)
    }

    /// Reads what [`Self::save`] wrote. The memory file is mapped, not read.
    pub fn load(paths: Paths<'_>, host: &Host, pools: &Pools) -> Result<(Self, Plugs)> {
        Self::load_with(paths.state, host, pools, |expected| {
            let base = Base::open(paths.memory)?;
            if base.bytes() != expected {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "the memory file {:?} has {} bytes, and its snapshot has {expected}",
                    paths.memory,
                    base.bytes()
                )));
            }
            Ok(Memory::new(base, pools.memory.clone())?)
        })
    }

    /// Reads a state file, and has `memory` supply so many bytes of that.
    pub fn load_with(
        state: &Path,
        host: &Host,
        pools: &Pools,
        memory: impl FnOnce(u64) -> Result<Memory>,
    ) -> Result<(Self, Plugs)> {
        let (Saved { machine, cpu, image, vsock_path, taps, bases, kvm, devices }, overlays) =
            file::load(state)?;
        cpu.check_runs_on(&host.cpu)?;
        let machine = Machine::new(machine, cpu, image)?;
        machine.check_can_be_saved()?;

        let drives = machine.config.drives.iter().map(|drive| Drive::open(drive, &pools.disk));
        let mut drives = drives.collect::<Result<Vec<_>>>()?;
        for ((DriveConfig { id, path, .. }, found), saved) in
            fingerprints(&machine.config, &drives).zip(bases)
        {
            if found? != saved {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "{path:?} is not the file that the drive {id:?} had when the snapshot was taken"
                )));
            }
        }
        overlays
            .apply(&mut drives.iter_mut().filter_map(Drive::overlay_mut).collect::<Vec<_>>())?;
        let drives = drives.iter_mut().map(Drive::seal).collect();
        let memory = memory(machine.shape.memory_bytes())?;
        Ok((
            Self { id: LayerId::random(), origin: None, machine, memory, drives, kvm, devices },
            Plugs { vsock_path, taps },
        ))
    }
}

/// Knows the file under each copy-on-write drive by its size and its start, where a file system has
/// its identity and its time of last use. A copy of the file passes, and no load has to read it all.
fn fingerprints<'a>(
    config: &'a MachineConfig,
    drives: &'a [Drive],
) -> impl Iterator<Item = (&'a DriveConfig, Result<String>)> {
    let fingerprint = |base: &Base| {
        let mut start = vec![0; base.bytes().min(128 << 10) as usize];
        base.file()
            .read_exact_at(&mut start, 0)
            .map_err(host(&format!("read {:?}", base.path())))?;
        Ok(format!("{} {:x}", base.bytes(), Sha256::digest(start)))
    };
    let overlaid = config.drives.iter().zip(drives).filter(|(config, _)| !config.read_only);
    overlaid.filter_map(move |(config, drive)| Some((config, fingerprint(drive.overlay()?.base()))))
}
