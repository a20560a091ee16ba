//! Filling the catalog from the store, at start.

use coppice_api::{Result, SnapshotId, StoreDamage};
use coppice_store::{Damage, FoundSnapshot, Key, Scan, Store};

use super::Durability;
use crate::catalog::Entry;
use crate::sandbox::Provenance;

impl Durability {
    /// What is damaged is reported, and left as it is.
    pub fn recover(&self) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let Scan { snapshots, sandboxes, mut damage, strays } = store.scan()?;
        let nodes: Vec<_> =
            snapshots.into_iter().map(|found| self.put_node(store, found)).collect();
        for found in sandboxes {
            let id = found.record.id;
            let names = [id.to_string()].into_iter().chain(found.record.settings.name.clone());
            match self.table.recover(found, Provenance::Store) {
                Ok(sandbox) => sandbox.keep_record(store),
                // If its TAP is gone, it stays in the store for a start at which that is back.
                Err(error) => {
                    let why = format!("{id} cannot be used: {error}");
                    damage.push(Damage { why, names: names.collect(), unreadable: false });
                }
            }
        }
        let is_damaged = !damage.is_empty();
        damage.into_iter().for_each(|damage| self.report(damage));
        if is_damaged {
            // There is no telling which layers a damaged file needs.
            store.keep_every_layer();
        } else {
            store.remove_strays(&strays)?;
        }

        let tree = &mut self.catalog.lock().tree;
        for id in nodes.into_iter().rev() {
            let Some(node) = tree.get(id).filter(|node| !node.is_held()) else { continue };
            if !node.value.golden {
                // Its sandbox was running when the process died, and was never written.
                tree.pin(id);
            } else if !node.has_children() && !is_damaged {
                tree.remove(id);
            }
        }
        Ok(())
    }

    fn put_node(
        &self,
        store: &Store,
        FoundSnapshot { record, handle }: FoundSnapshot,
    ) -> SnapshotId {
        let receipt = Some(store.receipt(Key::Snapshot(record.place.id)));
        let entry = Entry { durable: true, receipt, ..Entry::of_record(handle, &record) };
        self.catalog.lock().put_snapshot(record.place, record.lifetime, entry)
    }

    /// Says what is wrong, now and to whoever asks for one of its ids or names.
    fn report(&self, Damage { why, names, unreadable }: Damage) {
        tracing::warn!("{why}");
        self.damage.lock().push(StoreDamage { cause: why.clone(), affects: names.clone() });
        let mut catalog = self.catalog.lock();
        for name in names {
            if unreadable {
                catalog.unreadable.insert(name.clone(), why.clone());
            }
            catalog.damaged.insert(name, why.clone());
        }
    }
}
