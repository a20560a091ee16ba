//! The store as a whole: checking it, and backing it up.

use std::path::Path;

use coppice_api::{ErrorKind, Result, SandboxId, SnapshotId, StoreCheck};
use coppice_vm::CancelToken;

use super::Durability;
use crate::catalog::Catalog;

impl Durability {
    pub fn check(&self, cancel: &CancelToken) -> Result<StoreCheck> {
        let mut check = self.store()?.check(&|| cancel.is_cancelled())?;
        let catalog = self.catalog.lock();
        for id in check.damage.iter_mut().flat_map(|damage| &mut damage.affects) {
            if let Some(name) = name_of(&catalog, id) {
                *id = format!("{id} ({name})");
            }
        }
        drop(catalog);
        check.damage.extend_from_slice(&self.damage.lock());
        Ok(check)
    }

    pub fn back_up(&self, path: &Path, cancel: &CancelToken) -> Result<()> {
        let store = self.store()?;
        if let Some(damage) = self.damage.lock().first() {
            let why = "no backup would be whole, since the store is damaged";
            return Err(ErrorKind::WrongState.because(&damage.cause).context(why));
        }
        self.write_present(cancel)?;
        store.back_up(path, &|| cancel.is_cancelled())
    }
}

fn name_of(catalog: &Catalog, id: &str) -> Option<String> {
    let of_sandbox = || catalog.member(id.parse::<SandboxId>().ok()?)?.name.clone();
    let of_snapshot = || catalog.tree.get(id.parse::<SnapshotId>().ok()?)?.name().map(String::from);
    of_sandbox().or_else(of_snapshot)
}
