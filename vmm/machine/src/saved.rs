//! A snapshot as a state file and a memory file, and how those know the files that go with them.

use std::collections::BTreeMap;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_api::{ErrorKind, LayerId, Result, host};
use coppice_devices::layout::GENERATION_ID_ADDRESS;
use coppice_snapshot::file::{self, Overlays, Paths};
use coppice_snapshot::{Base, Memory, PAGE_SIZE, PageNumber, Seal};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::arch::{CpuModel, KvmState};
use crate::config::{DriveConfig, MachineConfig};
use crate::digests::Digests;
use crate::drive::Drive;
use crate::machine::Machine;
use crate::snapshot::{Pools, Snapshot};

/// No guest sees a mark in this page, since every restore writes a new generation id over it.
const SEALED_PAGE: PageNumber = PageNumber((GENERATION_ID_ADDRESS / PAGE_SIZE as u64) as u32);

/// The body of a state file. Generic only so that saving can borrow.
#[derive(Serialize, Deserialize)]
struct Saved<K, D> {
    machine: MachineConfig,
    cpu: Arc<CpuModel>,
    image: Option<String>,
    vsock_path: Option<PathBuf>,
    #[serde(default)]
    taps: BTreeMap<String, String>,
    /// For each copy-on-write drive, its file's size and a hash of its start.
    bases: Vec<String>,
    /// For the same drives. The first release wrote neither this nor a seal.
    #[serde(default)]
    base_files: Vec<BaseFile>,
    #[serde(default)]
    seal: Option<Seal>,
    kvm: K,
    devices: D,
}

/// The file under a drive: what it held, and enough to know the very file again without a read.
#[derive(Serialize, Deserialize)]
struct BaseFile {
    digest: String,
    inode: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

/// The names of a sandbox's ends on the host. Its saved files record them.
#[derive(Clone, Debug, Default)]
pub struct HostEndpoints {
    /// The Unix socket for vsock connections.
    pub vsock_path: Option<PathBuf>,
    /// The TAP of each network interface that has one.
    pub taps: BTreeMap<String, String>,
}

/// A state file that has been read, and not yet joined to its memory and drives.
pub struct StateFile {
    saved: Saved<KvmState, coppice_devices::State>,
    /// What was written to its drives.
    pub overlays: Overlays,
}

type CheckCpu<'a> = Box<dyn Fn(&CpuModel) -> Result<()> + 'a>;

/// What loading needs of a tenant.
pub struct Loader<'a> {
    /// Fails unless this host can run a guest that was booted on the CPU.
    pub check_cpu: CheckCpu<'a>,
    /// Where changed pages and blocks go.
    pub pools: &'a Pools,
    /// For telling that a drive's file is the right one.
    pub digests: &'a Digests,
}

impl StateFile {
    /// Reads and decodes it.
    pub fn read(path: &Path) -> Result<Self> {
        let (saved, overlays) = file::load(path)?;
        Ok(Self { saved, overlays })
    }
}

impl Snapshot {
    /// Writes it out, with the names of its sandbox's vsock socket and TAPs. With `since`, the
    /// memory file has only the pages that differ from that.
    pub fn save(
        &self,
        paths: Paths<'_>,
        since: Option<&Memory>,
        HostEndpoints { vsock_path, taps }: HostEndpoints,
        digests: &Digests,
    ) -> Result<()> {
        self.check()?;
        let Machine { shape, config, image } = &*self.machine;
        let bases = || writable_bases(config, &self.drives).map(|(_, base)| base);
        let mut memory = self.memory.clone();
        let saved = Saved {
            machine: config.clone(),
            cpu: shape.cpu.clone(),
            image: image.clone(),
            vsock_path,
            taps,
            bases: bases().map(size_and_start).collect::<Result<_>>()?,
            base_files: bases().map(|base| BaseFile::of(base, digests)).collect::<Result<_>>()?,
            seal: Some(Seal::apply(&mut memory, SEALED_PAGE)?),
            kvm: &self.kvm,
            devices: &self.devices,
        };
        let disks: Vec<_> = self.drives.iter().filter_map(Drive::overlay).collect();
        Ok(file::save(paths, &saved, &memory, since, &disks)?)
    }
}

impl Loader<'_> {
    /// Reads what [`Snapshot::save`] wrote. The memory file is mapped, not read.
    pub fn load(&self, paths: Paths<'_>) -> Result<(Snapshot, HostEndpoints)> {
        self.load_with(paths, |expected| {
            let base = Base::open(paths.memory)?;
            if base.bytes() != expected {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "the memory file {:?} has {} bytes, and its snapshot has {expected}",
                    paths.memory,
                    base.bytes()
                )));
            }
            Ok(Memory::new(base, self.pools.memory.clone())?)
        })
    }

    /// Reads a state file, and has `memory` supply so many bytes from the other path.
    pub fn load_with(
        &self,
        paths: Paths<'_>,
        memory: impl FnOnce(u64) -> Result<Memory>,
    ) -> Result<(Snapshot, HostEndpoints)> {
        let StateFile { saved, overlays } = StateFile::read(paths.state)?;
        (self.check_cpu)(&saved.cpu)?;
        let machine = Machine::new(saved.machine, saved.cpu, saved.image)?;
        machine.check_can_be_saved()?;
        let drives = machine.config.drives.iter().map(|drive| Drive::open(drive, &self.pools.disk));
        let mut drives = drives.collect::<Result<Vec<_>>>()?;
        let bases = writable_bases(&machine.config, &drives).zip(&saved.bases);
        for (index, ((DriveConfig { id, path, .. }, base), start)) in bases.enumerate() {
            let is_whole = |file: &BaseFile| file.is(base, self.digests);
            if size_and_start(base)? != *start
                || !saved.base_files.get(index).map_or(Ok(true), is_whole)?
            {
                return Err(ErrorKind::BadRequest.because(format_args!(
                    "{path:?} is not the file that the drive {id:?} had when the snapshot was taken"
                )));
            }
        }
        overlays
            .apply(&mut drives.iter_mut().filter_map(Drive::overlay_mut).collect::<Vec<_>>())?;

        let memory = memory(machine.shape.memory_bytes())?;
        if !saved.seal.map_or(Ok(true), |seal| seal.fits(&memory))? {
            return Err(mismatch(paths.memory, paths.state));
        }
        let snapshot = Snapshot {
            id: LayerId::random(),
            origin: None,
            machine,
            memory,
            drives: drives.iter_mut().map(Drive::seal).collect(),
            kvm: saved.kvm,
            devices: saved.devices,
        };
        Ok((snapshot, HostEndpoints { vsock_path: saved.vsock_path, taps: saved.taps }))
    }
}

fn mismatch(memory: &Path, state: &Path) -> coppice_api::Error {
    ErrorKind::BadRequest.because(format_args!(
        "{memory:?} does not hold the memory that {state:?} was saved with: it is another \
         snapshot's memory file, or lacks some of the diffs"
    ))
}

impl BaseFile {
    fn of(base: &Base, digests: &Digests) -> Result<Self> {
        let file = base.file().metadata().map_err(host(&format!("examine {:?}", base.path())))?;
        Ok(Self {
            digest: digests.of(base)?,
            inode: file.ino(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }

    /// Only a copy, or a file that has been touched, is hashed.
    fn is(&self, base: &Base, digests: &Digests) -> Result<bool> {
        let file = base.file().metadata().map_err(host(&format!("examine {:?}", base.path())))?;
        let is_unwritten = file.ino() == self.inode
            && (file.mtime(), file.mtime_nsec()) == self.modified
            // Linking it into a jail counts as a change.
            && ((file.ctime(), file.ctime_nsec()) == self.changed || file.nlink() > 1);
        if is_unwritten {
            base.remember_digest(self.digest.clone());
        }
        Ok(digests.of(base)? == self.digest)
    }
}

/// The files under the copy-on-write drives.
fn writable_bases<'a>(
    machine: &'a MachineConfig,
    drives: &'a [Drive],
) -> impl Iterator<Item = (&'a DriveConfig, &'a Base)> {
    let writable = machine.drives.iter().zip(drives).filter(|(config, _)| !config.read_only);
    writable.filter_map(|(config, drive)| Some((config, drive.overlay()?.base())))
}

fn size_and_start(base: &Base) -> Result<String> {
    let mut start = vec![0; base.bytes().min(128 << 10) as usize];
    base.file().read_exact_at(&mut start, 0).map_err(host(&format!("read {:?}", base.path())))?;
    Ok(format!("{} {:x}", base.bytes(), Sha256::digest(start)))
}
