//! Letting go of golden snapshots that are no longer used. Any of them can be made again.

use std::collections::BTreeSet;
use std::fs::{self, DirEntry, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use super::golden::Goldens;

/// How long files are kept that no monitor has loaded.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const SWEEP_EVERY: Duration = Duration::from_secs(3600);

impl Goldens {
    /// The size of their folder.
    pub fn bytes(&self) -> u64 {
        self.files().filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    pub fn collect(&self) {
        self.remove_outdated_nodes();
        let mut swept = self.swept.lock();
        if swept.is_none_or(|when| when.elapsed() >= SWEEP_EVERY) {
            *swept = Some(Instant::now());
            self.remove_old_files();
        }
    }

    /// Takes out of the tree those that no new sandbox would start from, and that nothing needs.
    fn remove_outdated_nodes(&self) {
        // While this is held, no load begins.
        let loaded = self.loaded.lock();
        let families: Option<Vec<_>> = loaded.values().map(|family| family.try_lock()).collect();
        let Some(families) = families else { return };
        let current: BTreeSet<_> = families.iter().flat_map(|it| &**it).map(|it| it.id).collect();
        let mut catalog = self.services.catalog.lock();
        // There is no telling what a damaged record needs.
        if !catalog.damaged.is_empty() {
            return;
        }
        let mut freed = Vec::new();
        for id in &catalog.goldens - &current {
            match catalog.tree.get(id).filter(|node| node.value.golden) {
                Some(node) if node.is_held() || node.has_children() => continue,
                Some(_) => freed.extend(catalog.remove_snapshot(id)),
                None => {}
            }
            catalog.goldens.remove(&id);
        }
        drop(catalog);
    }

    /// A family's lock is made anew by each load, and so has the time of the last.
    fn remove_old_files(&self) {
        for lock in self.files().filter(is_old) {
            let name = lock.file_name();
            let Some(name) = name.to_str() else { continue };
            if name.ends_with(".digest") {
                let _ = fs::remove_file(lock.path());
            } else if let Some(family) = name.strip_suffix(".lock")
                && !self.loaded.lock().contains_key(family)
                && let Ok(file) = File::open(lock.path())
                && file.try_lock().is_ok()
            {
                self.remove_versions(family, None);
            }
        }
    }

    /// Removes a family's files, but for one version. VMs that map them are unharmed.
    pub(super) fn remove_versions(&self, family: &str, kept: Option<&str>) {
        for entry in self.files() {
            let name = entry.file_name();
            let rest = name.to_str().and_then(|name| name.strip_prefix(family)?.strip_prefix('.'));
            if let Some((version, "state" | "memory")) = rest.and_then(|rest| rest.split_once('.'))
                && Some(version) != kept
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn files(&self) -> impl Iterator<Item = DirEntry> {
        fs::read_dir(&self.folder).into_iter().flatten().flatten()
    }
}

fn is_old(file: &DirEntry) -> bool {
    let modified = file.metadata().and_then(|file| file.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEPT_FOR))
}
