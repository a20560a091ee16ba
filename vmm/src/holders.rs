//! Which sandboxes hold each volume: one writer, or any number of readers.

use std::collections::{BTreeMap, BTreeSet};

use coppice_api::{ErrorKind, Result, SandboxId, VolumeInfo, VolumeMount};

#[derive(Default)]
pub struct Holders(BTreeMap<String, OfVolume>);

#[derive(Default)]
struct OfVolume {
    writer: Option<SandboxId>,
    readers: BTreeSet<SandboxId>,
}

impl Holders {
    /// Fails unless one more sandbox can write the volume, or with `read_only` read it.
    pub fn check(&self, name: &str, read_only: bool) -> Result<()> {
        let Some(OfVolume { writer, readers }) = self.0.get(name) else { return Ok(()) };
        let (holder, does) = match (writer, readers.first()) {
            (Some(writer), _) => (writer, "writes"),
            (None, Some(reader)) if !read_only => (reader, "reads"),
            _ => return Ok(()),
        };
        Err(ErrorKind::Conflict.because(format_args!(
            "the volume {name:?} is in use: {holder} {does} it, until that is deleted"
        )))
    }

    pub fn add(&mut self, sandbox: SandboxId, volumes: &[VolumeMount]) {
        for VolumeMount { name, read_only, .. } in volumes {
            let holders = self.0.entry(name.clone()).or_default();
            match read_only {
                true => drop(holders.readers.insert(sandbox)),
                false => holders.writer = Some(sandbox),
            }
        }
    }

    pub fn remove(&mut self, sandbox: SandboxId, volumes: &[VolumeMount]) {
        for VolumeMount { name, .. } in volumes {
            let Some(holders) = self.0.get_mut(name) else { continue };
            holders.writer.take_if(|writer| *writer == sandbox);
            holders.readers.remove(&sandbox);
            if holders.writer.is_none() && holders.readers.is_empty() {
                self.0.remove(name);
            }
        }
    }

    pub fn writer(&self, name: &str) -> Option<SandboxId> {
        self.0.get(name)?.writer
    }

    pub fn writers(&self) -> BTreeSet<SandboxId> {
        self.0.values().filter_map(|holders| holders.writer).collect()
    }

    /// Completes the store's description.
    pub fn describe(&self, info: VolumeInfo) -> VolumeInfo {
        let Some(OfVolume { writer, readers }) = self.0.get(&info.name) else { return info };
        VolumeInfo { writer: *writer, readers: readers.iter().copied().collect(), ..info }
    }
}
