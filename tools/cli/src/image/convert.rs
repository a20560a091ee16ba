//! `image pull` and `image import`, which need no monitor.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_api::reference::{in_full, is_reference, name_after};
use coppice_registry::Staged;
use coppice_rootfs::{Archive, Blobs, Image};
use serde_json::{Value, json};

use super::library::{self, Description, Library};
use super::{Naming, Settings};
use crate::moving::Registry;
use crate::output::{notice, with_meter, with_progress};

const DISK_MIB: u64 = 8192;
/// What a larger image has free.
const ROOM_MIB: u64 = 4096;
/// The most that an image may unpack to, unless `--disk` is larger.
const LIMIT_MIB: u64 = 64 << 10;

/// Returns the image's name.
pub fn pull(
    library: &Library,
    reference: &str,
    plain_http: bool,
    naming: &Naming,
    settings: &Settings,
) -> Result<String> {
    let source = in_full(reference);
    let pull = || {
        let mut registry = Registry::for_image(&source, plain_http)?;
        let name = choose_name(library, naming, &source)?;
        let image = with_progress("asking the registry", || registry.image())?;
        add(library, &name, (image, &mut registry), &source, settings).map(|()| name)
    };
    pull().with_context(|| format!("cannot pull {source}"))
}

/// The name of the image that `wanted` names, or is the reference of.
pub fn find_or_pull(library: &Library, wanted: &str) -> Result<String> {
    if !is_reference(wanted) {
        return Ok(wanted.into());
    }
    // Not just any image from there, which may have another's settings.
    let source = in_full(wanted);
    let name = name_after(&source);
    if library.read(&name).is_ok_and(|image| image.source == Some(source)) {
        return Ok(name);
    }
    pull(library, wanted, false, &Naming::default(), &Settings::default())
}

/// The name of the image that a Dockerfile's `FROM` means: ours of that name, or else a registry's.
pub fn find_base(library: &Library, from: &str) -> Result<String> {
    let own = from.strip_suffix(":latest").unwrap_or(from);
    if library::name(own).is_ok() && library.path(own).exists() {
        return Ok(own.into());
    } else if is_reference(from) || library::name(from).is_err() {
        return find_or_pull(library, from);
    } else if from != "scratch" {
        return find_or_pull(library, &format!("{from}:latest"));
    }
    let no_blobs = &mut Archive::folder(library.create()?);
    add(library, from, (Image::empty()?, no_blobs), "no files", &Settings::default())?;
    Ok(from.into())
}

/// Returns the image's name.
pub fn import(
    library: &Library,
    path: &Path,
    reference: Option<&str>,
    naming: &Naming,
    settings: &Settings,
) -> Result<String> {
    let import = || {
        let mut archive = open(library, path, limit(settings))?;
        let (image, tag) = archive.image(reference)?;
        // A layout may have only the tag, and no repository.
        let source = match tag {
            Some(tag) if tag.contains([':', '/']) => in_full(&tag),
            Some(tag) => format!("{}:{tag}", path::absolute(path)?.display()),
            None => path::absolute(path)?.display().to_string(),
        };
        let name = choose_name(library, naming, &source)?;
        add(library, &name, (image, &mut archive), &source, settings).map(|()| name)
    };
    import().with_context(|| format!("cannot import {}", path.display()))
}

fn open(library: &Library, path: &Path, limit: u64) -> Result<Archive> {
    let file = match path.to_str() {
        Some("-") => io::stdin().as_fd().try_clone_to_owned()?.into(),
        _ if path.is_dir() => return Ok(Archive::folder(path)),
        _ => File::open(path)?,
    };
    with_meter("reading the archive", file.metadata()?.len(), |meter| {
        Archive::tar(file, library.create()?, limit, |bytes| meter.set(bytes))
    })
}

fn limit(settings: &Settings) -> u64 {
    settings.disk.unwrap_or(0).max(LIMIT_MIB).saturating_mul(1 << 20)
}

/// A name that the user did not give replaces only an image from the same source.
fn choose_name(library: &Library, naming: &Naming, source: &str) -> Result<String> {
    if let Some(name) = &naming.name {
        return Ok(name.clone());
    }
    let name = name_after(source);
    library::name(&name).map_err(|_| anyhow!("it cannot be called {name:?}: give it a --name"))?;
    let same = || library.read(&name).is_ok_and(|old| old.source.as_deref() == Some(source));
    ensure!(
        !library.path(&name).exists() || same(),
        "the image {name:?} is from another source: give --name, with that name to replace it"
    );
    Ok(name)
}

fn add(
    library: &Library,
    name: &str,
    (mut image, blobs): (Image, &mut impl Blobs),
    source: &str,
    settings: &Settings,
) -> Result<()> {
    // The same image anew keeps its machine, and what was added to its file.
    let earlier = library.read(name).ok().filter(|old| old.source.as_deref() == Some(source));
    let earlier = earlier.unwrap_or_default();
    let mut description = Description {
        env: Some(
            image.env.iter().map(|(name, value)| (name.clone(), Some(value.clone()))).collect(),
        ),
        cwd: Some(image.cwd.clone()),
        user: image.user.clone(),
        entrypoint: image.entrypoint.clone(),
        cmd: image.cmd.clone(),
        shell: image.shell.clone(),
        warm: earlier.warm.or_else(|| Some(warm_up())),
        source: Some(source.into()),
        ..earlier
    };
    settings.apply(&mut description);
    image.cwd = description.cwd.clone().unwrap_or_default();
    let key = image.disk_key();

    // No hold is kept while layers arrive, so that a slow pull keeps no other command waiting.
    let mut staged: Option<Staged> = None;
    let (_hold, rootfs) = loop {
        let hold = library.hold()?;
        if let Some(found) = library.find_disk(key.hex())? {
            break (hold, found);
        } else if let Some(staged) = staged {
            let rootfs = library.place_disk(name, key.hex())?;
            let path = library.folder.join(&rootfs);
            with_progress("syncing the disk", || staged.publish(&path))?;
            break (hold, rootfs);
        }
        drop(hold);
        let disk = library.stage()?;
        with_meter("unpacking layers", image.bytes(), |meter| {
            image.write_disk(blobs, &disk.file, limit(settings), |bytes| meter.set(bytes))
        })?;
        disk_mib(&disk.file, settings)?;
        // A jail's user reads it through a mount, to which only its own mode matters.
        disk.file.set_permissions(Permissions::from_mode(0o444))?;
        staged = Some(disk);
    };
    let needed = disk_mib(&File::open(library.folder.join(&rootfs))?, settings)?;
    description.disk_mib = description.disk_mib.max(Some(needed));
    description.rootfs = Some(rootfs);
    let old = library.read(name).ok();
    library.write(name, &description.encode()?)?;
    mention_old_disk(old, &description);
    Ok(())
}

fn disk_mib(disk: &File, settings: &Settings) -> Result<u64> {
    let least = disk.metadata()?.len() >> 20;
    let mib = settings.disk.unwrap_or(DISK_MIB.max((least + ROOM_MIB).next_multiple_of(1024)));
    ensure!(mib >= least, "it needs a --disk of at least {least} MiB");
    Ok(mib)
}

/// Whichever of Python and Node the image has, and the Wasm runner that comes with init.
fn warm_up() -> Vec<Value> {
    let calls = [
        json!(["/proc/1/exe", "warm", "python"]),
        json!(["/proc/1/exe", "warm", "node"]),
        json!(["/proc/1/exe", "service", "/run/coppice/coppice-wasm", "serve"]),
    ];
    calls.map(|argv| json!({"argv": argv, "optional": true})).into()
}

pub fn mention_old_disk(old: Option<Description>, new: &Description) {
    let old = old.and_then(|old| old.rootfs).filter(|old| Some(old) != new.rootfs.as_ref());
    if old.is_some_and(|old| old.starts_with(library::DISKS)) {
        notice(
            "the old disk stays for what lies over it, until `coppice image prune` finds it unused",
        );
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_image_is_named_after_its_repository_or_file() {
        for (source, name) in [
            ("docker.io/library/python:3.13-slim", "python-3.13-slim"),
            ("localhost:5000/team/app:latest", "app"),
            ("x.example/app@sha256:0123456789abcdef", "app-0123456789ab"),
            ("/saved/my app.tar.gz", "my-app"),
            ("/saved/layout/", "layout"),
            ("/saved/layout:v2", "layout-v2"),
        ] {
            assert_eq!(name_after(source), name);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_accepted_name_leaves_the_folder(source in "[a./:@ \\\\\n-]{0,80}|\\PC*") {
            if let Ok(name) = library::name(&name_after(&source)) {
                prop_assert!(!name.contains('/') && !name.starts_with('.') && name.len() < 64);
            }
        }
    }
}
