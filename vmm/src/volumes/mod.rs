//! Volumes and mounts: disks of the store that are attached to a new sandbox.
//!
//! A volume's disk never changes. Its writer has a copy-on-write drive over it, which is in that
//! sandbox's snapshots like any other. When the writer is deleted, its drive becomes a new disk.

mod folders;
mod save;
mod workshop;

use std::collections::HashSet;
use std::path::{Component, Path};
use std::sync::Arc;

use coppice_api::{Error, ErrorKind, Result, SandboxId, VolumeInfo, VolumeMount, bad_request};
use coppice_machine::{Machine, VolumeCopy, check_cwd};
use coppice_snapshot::Base;
use coppice_store::Room;
use parking_lot::Mutex;

use crate::durability::Durability;
use crate::sandbox::{Options, SandboxInner, Services};
use crate::table::SandboxTable;
use crate::tags::check_name;
use folders::Folders;
pub use workshop::Workshop;

const DEFAULT_MIB: u64 = 8 << 10;
const MAX_MIB: u64 = 1 << 20;
const MAX_VOLUMES: usize = 100_000;
/// Init needs these as they are.
const RESERVED: [&str; 4] = ["/dev", "/proc", "/sys", "/run/coppice"];

pub struct Volumes {
    services: Arc<Services>,
    table: Arc<SandboxTable>,
    durability: Arc<Durability>,
    folders: Folders,
    /// Held while a volume gains a holder, loses its writer, or is deleted.
    handover: Mutex<()>,
}

/// A disk on its way into a guest.
pub struct Attachment {
    pub base: Base,
    pub path: String,
    /// What the guest is to write, unless it is to have the disk read-only.
    pub writes: Option<VolumeCopy>,
}

/// The contents of the volumes that a new sandbox is being given.
pub struct Versions(Vec<(String, Option<String>)>);

impl Volumes {
    pub fn new(
        services: Arc<Services>,
        table: Arc<SandboxTable>,
        durability: Arc<Durability>,
    ) -> Self {
        Self {
            services,
            table,
            durability,
            folders: Folders::default(),
            handover: Mutex::default(),
        }
    }

    pub fn create(&self, name: &str, size_mib: Option<u64>) -> Result<VolumeInfo> {
        let store = self.durability.store()?;
        check_name(name)?;
        let mib = size_mib.unwrap_or(DEFAULT_MIB);
        if !(1..=MAX_MIB).contains(&mib) {
            return Err(bad_request(format_args!("a volume has 1 to {MAX_MIB} MiB, not {mib}")));
        } else if store.volumes().len() >= MAX_VOLUMES {
            let why = format_args!("there are {MAX_VOLUMES} volumes already; delete some");
            return Err(ErrorKind::OverBudget.because(why));
        }
        let disk = store.add_disk(Room::ForSnapshots, |file, _, _| {
            let written = coppice_rootfs::write_empty_disk(file, (mib << 20).max(128 << 20));
            written.map_err(|error| ErrorKind::Host.because(format_args!("{error:#}")))
        })?;
        store.create_volume(name, &disk)?;
        self.describe(name)
    }

    pub fn describe(&self, name: &str) -> Result<VolumeInfo> {
        Ok(self.with_holders(self.durability.store()?.volume(name)?))
    }

    pub fn describe_all(&self) -> Vec<VolumeInfo> {
        let all = self.services.store.iter().flat_map(|store| store.volumes());
        all.map(|info| self.with_holders(info)).collect()
    }

    /// A writer that is being saved is left out, since a new sandbox waits for that.
    fn with_holders(&self, info: VolumeInfo) -> VolumeInfo {
        if self.doomed_writer(&info.name).is_some() {
            return info;
        }
        self.services.catalog.lock().holders.describe(info)
    }

    /// A writer that has been deleted, and could not be saved, goes with its last volume.
    pub fn delete(&self, name: &str) -> Result<()> {
        let store = self.durability.store()?;
        check_name(name).map_err(|_| Error::missing("volume", name))?;
        let doomed = self.doomed_writer(name);
        let saving = doomed.as_ref().map(|sandbox| sandbox.retirement.saving.lock());
        let handover = self.handover.lock();
        let holders = self.services.catalog.lock();
        if doomed.as_ref().is_none_or(|doomed| holders.holders.writer(name) != Some(doomed.id)) {
            holders.holders.check(name, false)?;
        }
        drop(holders);
        store.delete_volume(name)?;
        drop((handover, saving));
        // Its other volumes are no part of this request.
        doomed.iter().for_each(|sandbox| drop(self.save(sandbox)));
        Ok(())
    }

    /// The disks that `options` ask for, each before those that go inside it. It fixes the sandbox's id.
    pub fn open(
        &self,
        options: &mut Options,
        machine: &Machine,
    ) -> Result<(Vec<Attachment>, Versions)> {
        check(options, machine)?;
        let writer = *options.id.insert(SandboxId::random());
        let mut attachments = Vec::new();
        let mut versions = Vec::new();
        for VolumeMount { name, path, read_only } in &options.volumes {
            let store = self.durability.store()?;
            // If this fails, that one is still the writer.
            self.doomed_writer(name).iter().for_each(|sandbox| drop(self.save(sandbox)));
            self.services.catalog.lock().holders.check(name, *read_only)?;
            let base = store.open_volume(name)?;
            if !read_only {
                store.check_has_room()?;
            }
            versions.push((name.clone(), base.known_digest()));
            let writes = (!read_only).then(|| VolumeCopy { name: name.clone(), writer });
            attachments.push(Attachment { base, path: path.clone(), writes });
        }
        for mount in &options.mounts {
            let base = self.folders.open(self.durability.store()?, &mount.folder)?;
            attachments.push(Attachment { base, path: mount.path.clone(), writes: None });
        }
        attachments.sort_by_key(|attachment| Path::new(&attachment.path).components().count());
        Ok((attachments, Versions(versions)))
    }

    /// Has `add` enter a sandbox in the catalog, unless its volumes have changed since they were opened.
    pub fn hand_over(
        &self,
        versions: &Versions,
        add: impl FnOnce() -> Result<Arc<SandboxInner>>,
    ) -> Result<Arc<SandboxInner>> {
        let _handover = (!versions.0.is_empty()).then(|| self.handover.lock());
        for (name, digest) in &versions.0 {
            if Some(self.durability.store()?.volume_digest(name)?) != *digest {
                let why = format_args!("another sandbox has just written the volume {name:?}");
                return Err(ErrorKind::Conflict.because(why));
            }
        }
        let sandbox = add()?;
        let claim = |name| self.durability.store()?.set_writer(name, sandbox.id);
        sandbox
            .written_volumes()
            .try_for_each(claim)
            .inspect_err(|_| self.table.remove(&sandbox))?;
        Ok(sandbox)
    }

    /// One round of background work.
    pub fn tidy(&self) {
        self.folders.forget_unused();
        self.save_doomed();
    }
}

fn check(options: &Options, machine: &Machine) -> Result<()> {
    let Options { volumes, mounts, ephemeral, .. } = options;
    let count = volumes.len() + mounts.len();
    let spares = machine.config.spare_drives;
    if count > spares.into() {
        return Err(bad_request(format_args!(
            "its machine has room for {spares} more volumes and mounts, not {count}. A Linux image's has \
             room for 8, and one that the first release booted for none"
        )));
    }
    let mut names = HashSet::new();
    for VolumeMount { name, read_only, .. } in volumes {
        if !names.insert(name) {
            return Err(bad_request(format_args!("the volume {name:.100} is given twice")));
        } else if *ephemeral && !read_only {
            return Err(bad_request(format_args!(
                "an ephemeral sandbox cannot write the volume {name:.100}, since a crash would lose \
                 all of that"
            )));
        }
    }
    let mut seen = HashSet::new();
    for text in volumes.iter().map(|it| &it.path).chain(mounts.iter().map(|it| &it.path)) {
        let path = Path::new(text);
        let is_plain =
            check_cwd(text).is_ok() && !path.components().any(|it| it == Component::ParentDir);
        let is_reserved =
            RESERVED.iter().any(|it| path.starts_with(it) || Path::new(it).starts_with(path));
        if !is_plain || is_reserved || !seen.insert(path) {
            return Err(bad_request(format_args!(
                "nothing can be mounted at {text:.300}: give an absolute path with no `..`, which \
                 nothing else has, and which leaves {} alone",
                RESERVED.join(", ")
            )));
        }
    }
    Ok(())
}
