//! A layer's file. `docs/formats.md` specifies it.

use std::path::Path;
use std::sync::Arc;

use coppice_api::{LayerId, Moved, Result};
use coppice_machine::arch::{CpuModel, KvmState};
use coppice_machine::{Drive, DriveConfig, Machine, MachineConfig, Snapshot};
use coppice_snapshot::format::{Container, Delta, Tag, Writer};
use serde::{Deserialize, Serialize};

const HEAD: Tag = Tag(*b"layr", 0);
const ROOT: Tag = Tag(*b"mach", 0);
const KVM: Tag = Tag(*b"cpus", 0);
const DEVICES: Tag = Tag(*b"devs", 0);
/// The number of the delta of memory. Those of the drives follow.
const MEMORY: u32 = 0;

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    pub id: LayerId,
    pub base: Option<LayerId>,
    pub own: Moved,
    /// The machine's settings, if they may not be its base's.
    pub changed: Option<MachineConfig>,
    /// The drives that it has after those of its base.
    #[serde(default)]
    pub attached: Vec<Based>,
}

/// A drive, and the file under it.
pub type Based = (DriveConfig, Fingerprint);

/// What a layer with no base has besides.
#[derive(Serialize, Deserialize)]
pub struct Root {
    pub machine: MachineConfig,
    pub cpu: Arc<CpuModel>,
    pub image: Option<String>,
    /// The file under each drive.
    pub bases: Vec<Fingerprint>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fingerprint {
    pub digest: String,
    pub bytes: u64,
}

/// What a new layer lies over.
pub enum Under<'a> {
    /// With the drives that this one lacks.
    Layer(&'a Snapshot, Vec<Based>),
    Nothing(Box<Root>),
}

pub fn write(writer: &mut Writer<'_>, snapshot: &Snapshot, under: &Under<'_>) -> Result<Head> {
    let (base, attached) = match under {
        Under::Layer(base, attached) => (Some(*base), attached.clone()),
        Under::Nothing(root) => writer.encode(ROOT, root).map(|()| (None, Vec::new()))?,
    };
    snapshot.check()?;
    let changed = base.filter(|base| !Arc::ptr_eq(&base.machine, &snapshot.machine));
    let changed = changed.map(|_| snapshot.machine.config.clone());
    writer.encode(KVM, &snapshot.kvm)?;
    writer.encode(DEVICES, &snapshot.devices)?;
    let pages = snapshot.memory.write_delta(base.map(|base| &base.memory), writer, MEMORY)?;
    let mut blocks = 0;
    for (index, disk) in snapshot.drives.iter().filter_map(Drive::overlay).enumerate() {
        let since = base.and_then(|base| base.drives.get(index)?.overlay());
        blocks += disk.write_delta(since, writer, MEMORY + 1 + index as u32)?;
    }
    let head = Head {
        id: snapshot.id,
        changed,
        attached,
        base: base.map(|base| base.id),
        own: Moved { pages, blocks },
    };
    Ok(writer.encode(HEAD, &head).map(|()| head)?)
}

impl Head {
    /// The machine of its base, with the drives that it attaches.
    pub fn extend(&self, base: &Arc<Machine>) -> Result<Arc<Machine>> {
        if self.attached.is_empty() {
            return Ok(base.clone());
        }
        base.changed(|config| {
            for (drive, _) in &self.attached {
                config.attach_drive(drive.path.clone(), drive.volume.clone())?;
            }
            Ok(())
        })
    }
}

/// An open layer.
pub struct LayerFile {
    pub container: Arc<Container>,
    pub head: Head,
}

impl LayerFile {
    pub fn open(path: &Path, id: LayerId) -> Result<Self> {
        Self::of(Arc::new(Container::open(path)?), id)
    }

    pub fn of(container: Arc<Container>, id: LayerId) -> Result<Self> {
        let head: Head = container.decode(HEAD)?;
        if head.id != id {
            return Err(container.damaged(format!("it is the layer {}", head.id)).into());
        }
        Ok(Self { container, head })
    }

    /// Of a layer with no base. Every drive is one that is only ever read.
    pub fn root(&self) -> Result<(Root, Arc<Machine>)> {
        let root: Root = self.container.decode(ROOT)?;
        let machine =
            Machine::described(root.machine.clone(), root.cpu.clone(), root.image.clone());
        let machine = machine.and_then(|machine| machine.check_can_roll_back().map(|()| machine));
        let machine = machine.map_err(|error| self.container.damaged(error))?;
        if root.bases.len() != root.machine.drives.len() {
            return Err(self.container.damaged("its base images do not match its drives").into());
        }
        Ok((root, machine))
    }

    /// The drives that it is the first of its chain to have.
    pub fn new_drives(&self) -> Result<Vec<Based>> {
        if self.head.base.is_some() {
            return Ok(self.head.attached.clone());
        }
        let (root, _) = self.root()?;
        Ok(root.machine.drives.into_iter().zip(root.bases).collect())
    }

    /// The machine of a layer whose base has this one. Only what can change on a running machine is
    /// taken from the file.
    pub fn machine(&self, base: &Arc<Machine>) -> Result<Arc<Machine>> {
        let base = self.head.extend(base)?;
        let Some(changed) = &self.head.changed else { return Ok(base) };
        base.changed(|config| {
            for (limited, limit) in changed.limits() {
                if let Ok(old) = config.limit(&limited) {
                    *old = limit;
                }
            }
            config.balloon = config.balloon.and(changed.balloon).or(config.balloon);
            config.check_balloon()
        })
    }

    pub fn state(&self) -> Result<(KvmState, coppice_devices::State)> {
        Ok((self.container.decode(KVM)?, self.container.decode(DEVICES)?))
    }

    pub fn memory(&self, machine: &Machine) -> Result<Delta> {
        Ok(Delta::open(&self.container, MEMORY, machine.shape.memory_bytes())?)
    }

    pub fn drive(&self, index: usize, bytes: u64) -> Result<Delta> {
        Ok(Delta::open(&self.container, MEMORY + 1 + index as u32, bytes)?)
    }

    /// That of memory, then that of each drive, whose size is checked when the layer is used.
    fn deltas(&self, machine: &Machine, drives: usize) -> Result<Vec<Delta>> {
        let drives = (0..drives).map(|index| self.drive(index, u64::MAX));
        [self.memory(machine)].into_iter().chain(drives).collect()
    }

    /// Reads the saved state and every page.
    pub fn check(&self, machine: &Machine) -> Result<()> {
        self.state()?;
        Ok(self.deltas(machine, machine.config.drives.len())?.iter().try_for_each(Delta::check)?)
    }

    /// The same, but for the pages of a stub, which are checked as they come.
    pub fn check_what_is_here(&self, machine: &Machine) -> Result<()> {
        if self.container.origin().is_none() {
            return self.check(machine);
        }
        self.state()?;
        self.deltas(machine, machine.config.drives.len()).map(drop)
    }

    /// Writes this layer again with the `older` ones under it, which are newest first and bring no
    /// drive.
    pub fn absorb(
        &self,
        older: &[Self],
        machine: &Machine,
        writer: &mut Writer<'_>,
    ) -> Result<Head> {
        for tag in [KVM, DEVICES] {
            writer.put(tag, &self.container.get(tag)?)?;
        }
        let files = || [self].into_iter().chain(older);
        let drives = machine.config.drives.len();
        let mut deltas = vec![self.deltas(machine, drives)?];
        for file in older {
            deltas.push(file.deltas(machine, drives.saturating_sub(self.head.attached.len()))?);
        }
        let mut own = Moved::default();
        for number in MEMORY..=machine.config.drives.len() as u32 {
            let parts: Vec<_> = deltas.iter().filter_map(|all| all.get(number as usize)).collect();
            let count = if number == MEMORY { &mut own.pages } else { &mut own.blocks };
            *count += Delta::merge(&parts, writer, number)?;
        }
        let changed = files().find_map(|file| file.head.changed.clone());
        let base = older.last().unwrap_or(self).head.base;
        let head = Head { base, own, changed, ..self.head.clone() };
        Ok(writer.encode(HEAD, &head).map(|()| head)?)
    }
}
