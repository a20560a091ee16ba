//! Finding, at start, what an earlier process left. Only heads and records are read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use coppice_snapshot::store::{Container, Tag};
use coppice_snapshot::{Lifetime, Place, SnapshotId};
use serde::de::DeserializeOwned;

use super::layer::{Head, LayerFile};
use super::records::{Key, SANDBOX, SNAPSHOT, SandboxRecord, Settings, SnapshotRecord};
use super::{HINTS, LAYERS, Layer, LayerId, SANDBOXES, SNAPSHOTS, SnapshotHandle, Store};
use crate::error::{Error, Result};
use crate::sandbox::SandboxInner;
use crate::tenant::{Entry, Shared};

struct Recovery<'a> {
    store: &'a Store,
    tenant: &'a Arc<Shared>,
    /// For each layer that is there but cannot be used, why.
    unusable: HashMap<LayerId, String>,
    damaged: bool,
}

impl Shared {
    /// Fills the registry from the store. What is damaged is reported, and left as it is.
    pub fn recover(self: &Arc<Self>) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let mut recovery =
            Recovery { store, tenant: self, unusable: HashMap::new(), damaged: false };
        recovery.layers()?;
        let nodes = recovery.snapshots()?;
        recovery.sandboxes()?;
        if recovery.damaged {
            // There is no telling which layers a damaged file needs, so all stay for this run.
            let mut layers = store.layers.lock();
            layers.all.values().for_each(|layer| std::mem::forget(layer.handle.clone()));
            layers.gc_candidates.clear();
        } else {
            // A crash between two renames can leave a layer without its base, and without a record.
            let strays: Vec<_> = recovery.unusable.keys().map(LayerId::to_string).collect();
            [HINTS, LAYERS]
                .into_iter()
                .try_for_each(|shelf| store.folder.remove(shelf, &strays))?;
        }

        let mut registry = self.registry.lock();
        for id in nodes.into_iter().rev() {
            let Some(node) = registry.tree.get(id).filter(|node| !node.is_held()) else { continue };
            if !node.value.golden {
                // Its sandbox was running when the process died, and was never written.
                registry.tree.pin(id);
            } else if !node.has_children() && !recovery.damaged {
                registry.tree.remove(id);
            }
        }
        Ok(())
    }
}

impl Recovery<'_> {
    fn layers(&mut self) -> Result<()> {
        let (mut waiting, mut ready) = (HashMap::<LayerId, Vec<(Head, u64)>>::new(), Vec::new());
        for id in self.store.folder.list(LAYERS)?.iter().filter_map(|name| name.parse().ok()) {
            let read = LayerFile::open(&self.store.layer_path(id), id).and_then(|file| {
                let found = (file.head.clone(), file.container.bytes());
                match file.head.base {
                    Some(base) => waiting.entry(base).or_default().push(found),
                    None => ready.push((found, file.root()?.1)),
                }
                Ok(())
            });
            if let Err(error) = read {
                self.report(&error, []);
                self.unusable.insert(id, error.to_string());
            }
        }

        let mut layers = self.store.layers.lock();
        while let Some(((head, bytes), machine)) = ready.pop() {
            let children = waiting.remove(&head.id).into_iter().flatten();
            ready.extend(children.map(|child| (child, machine.clone())));
            layers.add(Layer::new(SnapshotHandle::stored(head.id, machine), &head, bytes));
        }

        // The rest lie over something that is damaged or missing, which is the file to name.
        let bases: HashMap<_, _> = waiting
            .iter()
            .flat_map(|(base, heads)| heads.iter().map(|(head, _)| (head.id, *base)))
            .collect();
        let mut causes: Vec<_> = waiting
            .keys()
            .filter(|base| !bases.contains_key(base))
            .map(|&base| (base, self.why_not(base)))
            .collect();
        while let Some((base, why)) = causes.pop() {
            for (head, _) in waiting.remove(&base).into_iter().flatten() {
                self.unusable.insert(head.id, why.clone());
                causes.push((head.id, why.clone()));
            }
        }
        Ok(())
    }

    /// Returns their ids, oldest first.
    fn snapshots(&mut self) -> Result<Vec<SnapshotId>> {
        let mut records: Vec<SnapshotRecord> =
            self.read(SNAPSHOTS, SNAPSHOT, |record: &SnapshotRecord| record.place.id.to_string())?;
        records.sort_unstable_by_key(|record| record.place.order);
        let (mut ids, mut by_layer) = (Vec::new(), HashMap::new());
        for SnapshotRecord { place, lifetime, layer, labels, expires_ms, golden } in records {
            let key = Key::Snapshot(place.id);
            let name =
                if let Lifetime::Named(name) = &lifetime { Some(name.clone()) } else { None };
            let Some(handle) = self.hold(key, name, &[layer]).and_then(|mut held| held.pop())
            else {
                continue;
            };

            // Deleting a node does not rewrite its children, so the layers say who is next.
            let mut registry = self.tenant.registry.lock();
            let layers = self.store.layers.lock();
            let above =
                || layers.chain(layer).find_map(|layer| by_layer.get(&layer.handle.id).copied());
            let parent = place
                .parent
                .and_then(|parent| registry.tree.get(parent).map(|_| parent).or_else(above));
            drop(layers);
            let expiry =
                Settings::time_left(expires_ms).and_then(|left| Instant::now().checked_add(left));
            let entry = Entry {
                handle,
                labels,
                expiry,
                golden,
                durable: true,
                receipt: Some(self.store.receipt(key)),
            };
            ids.push(registry.put_snapshot(Place { parent, ..place }, lifetime, entry));
            by_layer.insert(layer, place.id);
        }
        Ok(ids)
    }

    fn sandboxes(&mut self) -> Result<()> {
        for record in
            self.read(SANDBOXES, SANDBOX, |record: &SandboxRecord| record.id.to_string())?
        {
            let key = Key::Sandbox(record.id);
            let needed: Vec<_> = [record.layer].into_iter().chain(record.rollback_target).collect();
            let Some(held) = self.hold(key, record.settings.name.clone(), &needed) else {
                continue;
            };
            let (order, cursor) = (record.order, record.cursor.clone());
            let names = [record.id.to_string()].into_iter().chain(record.settings.name.clone());
            let (id, receipt) = (record.id, || self.store.receipt(key));
            // If its TAP is gone, it stays in the store for a start at which that is back.
            match SandboxInner::recovered(
                self.tenant,
                record,
                held[0].clone(),
                held.get(1).cloned(),
                receipt,
            ) {
                Ok(inner) => self.tenant.registry.lock().put_sandbox(&inner, order, cursor),
                Err(error) => self.report(&format_args!("{id} cannot be used: {error}"), names),
            }
        }
        Ok(())
    }

    fn read<T: DeserializeOwned>(
        &mut self,
        shelf: &str,
        tag: Tag,
        id: impl Fn(&T) -> String,
    ) -> Result<Vec<T>> {
        let mut records = Vec::new();
        for name in self.store.folder.list(shelf)? {
            let read = Container::open(&self.store.folder.path(shelf, &name)).and_then(|file| {
                let record = file.decode(tag)?;
                if id(&record) == name {
                    Ok(record)
                } else {
                    Err(file.damaged(format!("it is the record of {}", id(&record))))
                }
            });
            match read {
                Ok(record) => records.push(record),
                Err(error) => {
                    let error = Error::from(error);
                    self.tenant.registry.lock().unreadable.insert(name.clone(), error.to_string());
                    self.report(&error, [name]);
                }
            }
        }
        Ok(records)
    }

    /// Has a record hold its layers, if they can all be used.
    fn hold(
        &mut self,
        key: Key,
        name: Option<String>,
        layers: &[LayerId],
    ) -> Option<Vec<Arc<SnapshotHandle>>> {
        let held: Result<Vec<_>, _> =
            layers.iter().map(|&id| self.store.handle(id).ok_or(id)).collect();
        let held = held.inspect_err(|&id| {
            let why = format!("{} cannot be used: {}", key.file().1, self.why_not(id));
            self.report(&why, [key.file().1].into_iter().chain(name));
        });
        held.ok().inspect(|held| self.store.writing.lock().hold(key, held.clone()))
    }

    fn why_not(&self, id: LayerId) -> String {
        self.unusable
            .get(&id)
            .cloned()
            .unwrap_or_else(|| format!("{:?} is missing", self.store.layer_path(id)))
    }

    /// Says what is wrong, now and to whoever asks for one of these ids or names.
    fn report(&mut self, why: &dyn std::fmt::Display, names: impl IntoIterator<Item = String>) {
        self.damaged = true;
        self.tenant.warn(why);
        self.tenant
            .registry
            .lock()
            .damaged
            .extend(names.into_iter().map(|name| (name, why.to_string())));
    }
}
