//! Which files a tenant's sandboxes and snapshots lie over, so that none is deleted under them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use coppice_snapshot::{Base, SnapshotId};
use serde::Serialize;

use super::Store;
use super::layer::LayerFile;
use crate::error::Result;
use crate::machine::MachineConfig;
use crate::tenant::{Shared, Tenant};

/// A file under a drive.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BaseUse {
    /// Where it is, or was.
    pub path: PathBuf,
    /// Whether a sandbox needs it, or a snapshot that is not golden.
    pub used: bool,
    /// The golden snapshots over it, which can be made again.
    pub golden: Vec<SnapshotId>,
}

impl Tenant {
    /// Lists the files under the drives of every sandbox and snapshot. It fails while the store is
    /// damaged, since there is no telling what the damaged part needs.
    pub fn bases(&self) -> Result<Vec<BaseUse>> {
        let tenant = &self.0;
        let moved = tenant.store.as_ref().map(|store| store.moved_bases(tenant)).transpose()?;
        let (mut found, mut real) = (BTreeMap::new(), BTreeMap::new());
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
        for machine in self.sandboxes().iter().filter_map(|sandbox| sandbox.machine().ok()) {
            note(&machine, None);
        }
        let registry = tenant.registry.lock();
        if let Some(name) = registry.damaged.keys().next() {
            return Err(registry.missing("record", name).context("the store is damaged"));
        }
        for (id, node) in registry.tree.nodes() {
            note(&node.value.handle.machine.config, node.value.golden.then_some(id));
        }
        Ok(found.into_values().collect())
    }
}

impl Store {
    /// For each file that layers name by one path and find at another, those two.
    fn moved_bases(&self, tenant: &Shared) -> Result<Vec<(PathBuf, PathBuf)>> {
        let layers = self.layers.lock();
        let roots = layers.all.iter().filter(|(_, layer)| layer.base.is_none());
        let roots = roots.map(|(&id, _)| Ok(LayerFile::open(&self.layer_path(id), id)?.root()?.0));
        let roots = roots.collect::<Result<Vec<_>>>()?;
        drop(layers);
        let drives = roots.iter().flat_map(|root| root.machine.drives.iter().zip(&root.bases));
        let mut moved = Vec::new();
        for (drive, wanted) in drives {
            let found = self.base_of(tenant, drive, wanted).ok();
            match found.and_then(|base| base.path().canonicalize().ok()) {
                Some(now) => moved.extend((now != drive.path).then(|| (drive.path.clone(), now))),
                // It may be a disk that cannot be read just now, which is not to pass for unused.
                None => tenant
                    .root_disks()
                    .filter(|path| !matches!(path.try_exists(), Ok(false)))
                    .try_for_each(|path| Base::open(&path).map(drop))?,
            }
        }
        Ok(moved)
    }
}
