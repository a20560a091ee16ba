//! A store's folder, and the kinds of file in it.

use std::fs::File;
use std::io;
use std::path::Path;

use coppice_api::{LayerId, Result, SandboxId, SnapshotId, host};
use coppice_machine::is_digest;
use coppice_snapshot::format::Folder;

pub const LAYERS: &str = "layers";
pub const SNAPSHOTS: &str = "snapshots";
pub const SANDBOXES: &str = "sandboxes";
pub const HINTS: &str = "hints";
pub const BASES: &str = "bases";
pub const DISKS: &str = "disks";
pub const VOLUMES: &str = "volumes";
pub const SECRETS: &str = "secrets";
/// After the name of a volume or a secret.
pub const RECORD: &str = ".record";
pub const AUTHORITY: &str = "authority.key";
/// After the name of a sandbox's record.
pub const STALE: &str = ".stale";

/// A store's folder, which no other process can open meanwhile.
pub struct StoreFolder(pub(crate) Folder);

impl StoreFolder {
    /// Opens it, or makes it.
    pub fn open(path: &Path) -> Result<Self> {
        let shelves = [LAYERS, SNAPSHOTS, SANDBOXES, HINTS, BASES, DISKS, VOLUMES, SECRETS];
        Ok(Self(Folder::open(path, &shelves, is_ours)?))
    }

    /// A file with no name for written blocks that do not fit in memory, and the room that it may
    /// take: half of what is free, so that the same can still be stored.
    pub fn spill_file(&self) -> Result<(File, u64)> {
        Ok((self.0.scratch()?.into_file(), free_bytes(&self.0)? / 2))
    }
}

/// What its disk has free.
pub fn free_bytes(folder: &Folder) -> Result<u64> {
    let measure = || io::Result::Ok(rustix::fs::fstatvfs(File::open(folder.path(LAYERS, ""))?)?);
    let space = measure().map_err(host("measure the store's free space"))?;
    Ok(space.f_bavail.saturating_mul(space.f_frsize))
}

pub fn stale_mark(id: SandboxId) -> String {
    format!("{id}{STALE}")
}

/// For a name that is safe in a path.
pub fn named_record(name: &str) -> String {
    format!("{name}{RECORD}")
}

/// Whether a store would have a file of this name on this shelf.
fn is_ours(shelf: &str, name: &str) -> bool {
    let is_layer = |name: &str| name.parse::<LayerId>().is_ok();
    match shelf {
        LAYERS | HINTS => is_layer(name),
        SNAPSHOTS => name.parse::<SnapshotId>().is_ok(),
        SANDBOXES => name.strip_suffix(STALE).unwrap_or(name).parse::<SandboxId>().is_ok(),
        BASES => is_digest(name.trim_end_matches(".path")),
        DISKS => is_digest(name),
        VOLUMES => name.ends_with(RECORD),
        SECRETS => name.ends_with(RECORD) || name == AUTHORITY,
        // What a crash of the first release can have left among the scratch files.
        _ => name.strip_prefix("staged-").is_some_and(is_layer),
    }
}
