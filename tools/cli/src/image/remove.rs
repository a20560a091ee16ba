//! `image rm` and `image prune`. A disk goes only if the monitor says that nothing lies over it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coppice_api::routes;
use coppice_client::{Client, Endpoint, folders};
use serde_json::json;

use super::dockerfile;
use super::library::{Library, SCRATCH};
use crate::output::{Output, notice, with_progress};
use crate::{monitor, values};

#[derive(Default)]
struct Freed {
    bytes: u64,
    /// The disks that sandboxes or snapshots need.
    kept: Vec<PathBuf>,
}

pub fn images(out: Output, library: &Library, names: &[String]) -> Result<()> {
    let _alone = library.take_over()?;
    let mut disks = Vec::new();
    for name in names {
        ensure!(library.path(name).symlink_metadata().is_ok(), "there is no image {name:?}");
        disks.extend(library.disks(Some(name))?);
        // It may have been made for another name.
        let rootfs = library.read(name).ok().and_then(|image| image.rootfs);
        let rootfs = rootfs.map(|path| library.folder.join(path));
        disks.extend(library.disks(None)?.into_iter().filter(|disk| Some(disk) == rootfs.as_ref()));
    }
    remove(library, |name| names.iter().any(|removed| removed == name))?;
    let freed = free(library, disks).context("the disks stay, for `coppice image prune`")?;
    report(out, names, &freed)
}

pub fn unused(out: Output, library: &Library) -> Result<()> {
    let _alone = library.take_over()?;
    // No build is booting, so these are of builds that were killed.
    remove(library, |name| name.starts_with(SCRATCH))?;
    dockerfile::clear_cache(witness()?.as_mut())?;
    report(out, &[], &free(library, library.disks(None)?)?)
}

fn remove(library: &Library, is_removed: impl Fn(&str) -> bool) -> Result<()> {
    for name in library.names()?.iter().filter(|name| is_removed(name)) {
        fs::remove_file(library.path(name)).with_context(|| format!("cannot remove {name:?}"))?;
    }
    // A sandbox whose image is on its first boot is not yet known to need the disk.
    let mut locks = library.golden_files(&is_removed);
    locks.retain(|path| path.extension() == Some("lock".as_ref()));
    with_progress("waiting for the image's first boot to end", || {
        locks.iter().for_each(|path| drop(File::open(path).and_then(|lock| lock.lock())));
    });
    library.remove_golden(is_removed);
    Ok(())
}

/// Removes those of `disks` that nothing needs.
fn free(library: &Library, disks: Vec<PathBuf>) -> Result<Freed> {
    let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
    let mut disks: Vec<_> = disks.into_iter().map(|disk| (real(disk.clone()), disk)).collect();
    disks.sort_unstable();
    disks.dedup();
    for name in library.names()? {
        let rootfs = library.read(&name)?.rootfs.map(|path| real(library.folder.join(path)));
        disks.retain(|(real, _)| Some(real) != rootfs.as_ref());
    }
    let mut freed = Freed::default();
    if disks.is_empty() {
        return Ok(freed);
    }
    let mut client = witness()?;
    let listed = client.as_mut().map(|client| client.call(routes::LIST_BASES.at([]), &()));
    let bases = listed.transpose()?.map(|listed| listed.bases).unwrap_or_default();
    for (real, disk) in disks {
        let over = || bases.iter().filter(|base| base.path == real);
        if over().any(|base| base.used) {
            freed.kept.push(disk);
            continue;
        }
        if let Some(client) = &mut client {
            for id in over().flat_map(|base| &base.golden) {
                client.call(routes::DELETE_SNAPSHOT.at([&id.to_string()]), &())?;
            }
        }
        freed.bytes += disk.symlink_metadata()?.blocks() * 512;
        Library::remove_disk(&disk).with_context(|| format!("cannot remove {disk:?}"))?;
    }
    Ok(freed)
}

/// The monitor that knows what lies over the home's disks, unless there can be nothing.
fn witness() -> Result<Option<Client>> {
    if let Some(Endpoint::Socket(named)) = monitor::named()? {
        let home = folders::home()?;
        let is_the_homes = named.canonicalize().ok() == home.join("api.sock").canonicalize().ok();
        ensure!(
            is_the_homes || !home.join("store").exists(),
            "COPPICE_SOCKET names another monitor than the home's, whose store may need the disks"
        );
    }
    monitor::find_or_restart()
}

fn report(out: Output, removed: &[String], Freed { bytes, kept }: &Freed) -> Result<()> {
    let kept: Vec<_> = kept.iter().map(|path| path.to_string_lossy()).collect();
    if !out.json {
        notice(format_args!("freed {}", values::size(*bytes)));
        for path in &kept {
            notice(format_args!(
                "sandboxes or snapshots lie over {path}: after removing them, run `coppice image prune`"
            ));
        }
    }
    out.quiet_result(&json!({"removed": removed, "freed_bytes": bytes, "kept": kept}))
}
