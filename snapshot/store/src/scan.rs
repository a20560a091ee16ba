//! Finding, at start, what an earlier process left. Only heads and records are read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use coppice_api::{LayerId, Result};
use coppice_snapshot::Lifetime;
use coppice_snapshot::format::{Container, Tag};
use serde::de::DeserializeOwned;

use crate::Store;
use crate::folder::{HINTS, LAYERS, SANDBOXES, SNAPSHOTS, STALE, stale_mark};
use crate::handle::SnapshotHandle;
use crate::layer_file::{Head, LayerFile};
use crate::layers::Layer;
use crate::records::{Key, SANDBOX, SNAPSHOT, SandboxRecord, SnapshotRecord};

/// What a store holds.
#[derive(Default)]
pub struct Scan {
    /// Oldest first. Each one's parent is among them.
    pub snapshots: Vec<FoundSnapshot>,
    /// In no order.
    pub sandboxes: Vec<FoundSandbox>,
    /// What it cannot give back.
    pub damage: Vec<Damage>,
    /// The layers that cannot be used. If nothing is damaged, a crash between two renames left them.
    pub strays: Vec<LayerId>,
}

/// A node of the tree.
pub struct FoundSnapshot {
    /// Its record.
    pub record: SnapshotRecord,
    /// Its contents.
    pub handle: Arc<SnapshotHandle>,
}

/// A sandbox.
pub struct FoundSandbox {
    /// Its record.
    pub record: SandboxRecord,
    /// Its state.
    pub handle: Arc<SnapshotHandle>,
    /// Where its rollback goes by default.
    pub rollback_target: Option<Arc<SnapshotHandle>>,
    /// It was [marked](Store::mark_stale) as having gone on since.
    pub is_stale: bool,
}

/// Something that cannot be used. Its files are left as they are.
pub struct Damage {
    /// What is wrong.
    pub why: String,
    /// The id and the name of the snapshot or sandbox that this costs, as far as they are known.
    pub names: Vec<String>,
    /// It is a record that cannot be read, so there may be a name that is not known.
    pub unreadable: bool,
}

struct Scanner<'a> {
    store: &'a Store,
    /// For each layer that is there but cannot be used, why.
    unusable: HashMap<LayerId, String>,
    found: Scan,
}

impl Store {
    /// Reads what is in the folder. It comes once, ahead of everything else.
    pub fn scan(&self) -> Result<Scan> {
        let mut scanner = Scanner { store: self, unusable: HashMap::new(), found: Scan::default() };
        self.scan_disks()?;
        scanner.found.damage = self.scan_volumes()?;
        scanner.layers()?;
        scanner.snapshots()?;
        scanner.sandboxes()?;
        Ok(Scan { strays: scanner.unusable.into_keys().collect(), ..scanner.found })
    }

    /// Keeps the layers and disks that are there now for as long as this process lasts.
    pub fn keep_every_layer(&self) {
        let mut data = self.data.lock();
        data.kept = data.sizes.keys().cloned().collect();
        drop(data);
        let mut layers = self.layers.lock();
        layers.all.values().for_each(|layer| std::mem::forget(layer.handle.clone()));
        layers.gc_candidates.clear();
        layers.keeps_all = true;
    }

    /// Removes the files of [`Scan::strays`], and the base images that no layer needs.
    pub fn remove_strays(&self, strays: &[LayerId]) -> Result<()> {
        let names: Vec<_> = strays.iter().map(LayerId::to_string).collect();
        self.remove_unused_pins()?;
        self.folder.remove(HINTS, &names)?;
        Ok(self.folder.remove(LAYERS, &names)?)
    }
}

impl Scanner<'_> {
    fn layers(&mut self) -> Result<()> {
        let mut waiting = HashMap::<LayerId, Vec<(Head, u64)>>::new();
        let mut origins = HashMap::new();
        let mut ready = Vec::new();
        for id in self.store.folder.list(LAYERS)?.iter().filter_map(|name| name.parse().ok()) {
            let read = LayerFile::open(&self.store.layer_path(id), id).and_then(|file| {
                let found = (file.head.clone(), file.container.bytes());
                origins.extend(file.container.origin().map(|origin| (id, origin.to_owned())));
                match file.head.base {
                    Some(base) => waiting.entry(base).or_default().push(found),
                    None => {
                        ready.push(file.root().map(|(root, machine)| (found, Some(root), machine))?)
                    }
                }
                Ok(())
            });
            if let Err(error) = read {
                self.report(error.to_string(), Vec::new());
                self.unusable.insert(id, error.to_string());
            }
        }

        let mut layers = self.store.layers.lock();
        while let Some(((head, bytes), root, machine)) = ready.pop() {
            for child in waiting.remove(&head.id).into_iter().flatten() {
                match child.0.extend(&machine) {
                    Ok(machine) => ready.push((child, None, machine)),
                    Err(error) => {
                        let why = format!("{:?}: {error}", self.store.layer_path(child.0.id));
                        self.unusable.insert(child.0.id, why);
                    }
                }
            }
            let handle = SnapshotHandle::stored(head.id, machine);
            let origin = origins.remove(&head.id);
            layers.add(Layer { origin, ..Layer::new(handle, &head, root.as_ref(), bytes) });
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

    fn snapshots(&mut self) -> Result<()> {
        let name_of = |record: &SnapshotRecord| record.place.id.to_string();
        let mut records = self.read(SNAPSHOTS, SNAPSHOT, name_of)?;
        records.sort_unstable_by_key(|record| record.place.order);
        let mut ids = HashSet::new();
        let mut by_layer = HashMap::new();
        for mut record in records {
            let name = match &record.lifetime {
                Lifetime::Named(name) => Some(name.clone()),
                _ => None,
            };
            let held = self.hold(Key::Snapshot(record.place.id), name, &[record.layer]);
            let Some(handle) = held.and_then(|mut held| held.pop()) else { continue };
            if record.place.parent.is_some_and(|parent| !ids.contains(&parent)) {
                // Deleting a node does not rewrite its children, so the layers say who is next.
                let layers = self.store.layers.lock();
                let mut below = layers.chain(record.layer);
                record.place.parent =
                    below.find_map(|layer| by_layer.get(&layer.handle.id).copied());
            }
            ids.insert(record.place.id);
            by_layer.insert(record.layer, record.place.id);
            self.found.snapshots.push(FoundSnapshot { record, handle });
        }
        Ok(())
    }

    fn sandboxes(&mut self) -> Result<()> {
        let name_of = |record: &SandboxRecord| record.id.to_string();
        let names: HashSet<_> = self.store.folder.list(SANDBOXES)?.into_iter().collect();
        let is_orphan =
            |name: &&String| name.strip_suffix(STALE).is_some_and(|id| !names.contains(id));
        let orphans: Vec<_> = names.iter().filter(is_orphan).cloned().collect();
        self.store.folder.remove(SANDBOXES, &orphans)?;

        for record in self.read(SANDBOXES, SANDBOX, name_of)? {
            let needed: Vec<_> = [record.layer].into_iter().chain(record.rollback_target).collect();
            let name = record.settings.name.clone();
            let Some(held) = self.hold(Key::Sandbox(record.id), name, &needed) else { continue };
            let handle = held[0].clone();
            let rollback_target = held.get(1).cloned();
            let is_stale = names.contains(&stale_mark(record.id));
            self.found.sandboxes.push(FoundSandbox { record, handle, rollback_target, is_stale });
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
        for name in self.store.folder.list(shelf)?.into_iter().filter(|name| !name.ends_with(STALE))
        {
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
                    let why = coppice_api::Error::from(error).to_string();
                    self.found.damage.push(Damage { why, names: vec![name], unreadable: true });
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
            self.report(why, [key.file().1].into_iter().chain(name).collect());
        });
        held.ok().inspect(|held| self.store.writing.lock().hold(key, held.clone()))
    }

    fn why_not(&self, id: LayerId) -> String {
        self.unusable
            .get(&id)
            .cloned()
            .unwrap_or_else(|| format!("{:?} is missing", self.store.layer_path(id)))
    }

    fn report(&mut self, why: String, names: Vec<String>) {
        self.found.damage.push(Damage { why, names, unreadable: false });
    }
}
