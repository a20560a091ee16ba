//! `RUN --mount`. What is mounted is a copy on the guest's own disk, which goes when the command ends.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coppice_archive::top_folder;
use coppice_registry::Staged;
use tar::{EntryType, Header};

use super::cache::mounts_folder;
use super::stage::{Contents, Files, Mount, key};
use crate::image::guest::{Guest, Placement};

/// In the guest. It holds what one command needs, and the image is not to have.
pub const STAGING: &str = "/.coppice-build";

/// A sparse file would otherwise fill the host's disk.
const LARGEST_CACHE: u64 = 16 << 30;

/// Each with the path that was created to mount it on, or else nothing.
pub struct Mounts<'a>(Vec<(&'a Mount, String)>);

impl<'a> Mounts<'a> {
    /// `install` puts files at a path.
    pub fn attach(
        guest: &mut Guest,
        mounts: &'a [Mount],
        mut install: impl FnMut(&mut Guest, &Files, &str) -> Result<()>,
    ) -> Result<Self> {
        let mut attached = Vec::new();
        for (index, mount) in mounts.iter().enumerate() {
            let source = format!("{STAGING}/{index}");
            match &mount.contents {
                Contents::Bound(files) => install(guest, files, &source)?,
                Contents::Folder { cache, owner, mode } => {
                    let placement =
                        Placement { path: STAGING, owner: Some(owner), mode: Some(*mode) };
                    // Or that owner would have the folder above too.
                    guest.make_folder(STAGING)?;
                    guest.install(placement, |archive| write_folder(index, archive))?;
                    cache.iter().try_for_each(|id| load_cache(guest, id, &source))?;
                }
            }
            let access = if mount.is_writable { "rw" } else { "ro" };
            let created = guest.init(&["build", "mount", &source, &mount.target, access])?;
            attached.push((mount, created));
        }
        Ok(Self(attached))
    }

    pub fn detach(self, guest: &mut Guest) -> Result<()> {
        for (index, (mount, created)) in self.0.iter().enumerate().rev() {
            guest.init(&["build", "unmount", &mount.target, created])?;
            if let Contents::Folder { cache: Some(id), .. } = &mount.contents {
                let saved = save_cache(guest, id, &format!("{STAGING}/{index}"));
                saved.with_context(|| format!("cannot keep the cache {id:?}"))?;
            }
        }
        Ok(())
    }
}

fn write_folder(index: usize, archive: &mut dyn Write) -> Result<()> {
    archive.write_all(&top_folder())?;
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Directory);
    header.set_size(0);
    let mut archive = tar::Builder::new(archive);
    archive.append_data(&mut header, index.to_string(), io::empty())?;
    Ok(archive.finish()?)
}

fn cache_path(id: &str) -> Result<PathBuf> {
    Ok(mounts_folder()?.join(format!("{}.tar", key(&id))))
}

fn load_cache(guest: &Guest, id: &str, folder: &str) -> Result<()> {
    let Ok(mut saved) = File::open(cache_path(id)?) else { return Ok(()) };
    guest.install(Placement::at(folder), |archive| Ok(io::copy(&mut saved, archive).map(drop)?))
}

fn save_cache(guest: &Guest, id: &str, folder: &str) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(mounts_folder()?)?;
    let mut staged = Staged::new(&mounts_folder()?)?;
    guest.gather(&[folder.into()], &[])?.read_with(|archive| {
        let len = io::copy(&mut archive.take(LARGEST_CACHE), &mut staged.file)?;
        ensure!(len < LARGEST_CACHE, "it has over {} GiB", LARGEST_CACHE >> 30);
        Ok(())
    })?;
    Ok(staged.publish(&cache_path(id)?)?)
}
