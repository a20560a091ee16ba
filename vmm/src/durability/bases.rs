//! Which files a tenant's sandboxes and snapshots lie over, so that none is deleted under them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use coppice_api::{BaseUse, Result, SnapshotId};
use coppice_machine::MachineConfig;
use coppice_store::Store;

use super::Durability;

impl Durability {
    pub fn bases(&self) -> Result<Vec<BaseUse>> {
        let moved = self.store.as_deref().map(Store::moved_bases).transpose()?;
        let mut found = BTreeMap::new();
        let mut real = BTreeMap::new();
        let resolve = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        let mut note = |machine: &MachineConfig, golden: Option<SnapshotId>| {
            for drive in machine.own_drives() {
                let now = moved.iter().flatten().filter(|(was, _)| *was == drive.path);
                for path in now.map(|(_, now)| now).chain([&drive.path]) {
                    let path = real.entry(path.clone()).or_insert_with_key(resolve);
                    let new = || BaseUse { path: path.clone(), used: false, golden: Vec::new() };
                    let base = found.entry(path.clone()).or_insert_with(new);
                    base.used |= golden.is_none();
                    base.golden.extend(golden);
                }
            }
        };
        // Sandboxes first: one that goes meanwhile has left its snapshots in the tree.
        for machine in self.table.all().iter().filter_map(|sandbox| sandbox.machine().ok()) {
            note(&machine, None);
        }
        let catalog = self.catalog.lock();
        if let Some(name) = catalog.damaged.keys().next() {
            return Err(catalog.missing("record", name).context("the store is damaged"));
        }
        let nodes = catalog.tree.nodes().into_iter();
        let machines: Vec<_> = nodes
            .map(|(id, node)| (node.value.handle.machine.clone(), node.value.golden.then_some(id)))
            .collect();
        drop(catalog);
        for (machine, golden) in machines {
            note(&machine.config, golden);
        }
        Ok(found.into_values().collect())
    }
}
