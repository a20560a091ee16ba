//! From a [`Source`] to the monitor's store, which checks what it is given.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use coppice_api::routes::{self, Target};
use coppice_api::{ErrorKind, ImportRequest};
use coppice_client::{Client, Error, folders};
use coppice_registry::{Staged, sparse};
use coppice_rootfs::{Blob, read_document};
use serde::de::DeserializeOwned;

use super::manifest::{Config, Manifest, Part};
use super::{Moved, Source, Tally};
use crate::flags::Arrival;
use crate::monitor;
use crate::output::{with_meter, with_progress};

/// How much of a layer goes in one request.
const PIECE: u64 = 8 << 20;

/// Base images that this command added to the home, and removes unless the store takes them up.
struct Unclaimed {
    paths: Vec<PathBuf>,
    /// Their folder, locked, so that no other command's snapshot comes to lie over one meanwhile.
    _alone: File,
}

impl Unclaimed {
    fn new() -> Result<Self> {
        let folder = folders::home()?.join("bases");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        let lock = made.and_then(|()| File::open(&folder));
        let lock = lock.with_context(|| format!("cannot keep base images in {folder:?}"))?;
        with_progress("waiting for another import", || lock.lock())?;
        Ok(Self { paths: Vec::new(), _alone: lock })
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for path in &self.paths {
            // The error that led here is the one to report.
            let _ = fs::remove_file(path);
        }
    }
}

pub fn run(mut source: impl Source, arrival: &Arrival) -> Result<Moved> {
    let document = source.manifest()?;
    let manifest = Manifest::decode(&document)?;
    let config = source.get(&manifest.config, |from| read_document(from)).context("its config")?;
    let config: Config = serde_json::from_slice(&config).context("its config is not valid")?;
    let client = &mut monitor::connect_or_start(None)?;

    // A client with no home can still bring layers, so the error waits until a base is missing.
    let mut tally = Tally::default();
    let mut unclaimed = Unclaimed::new();
    let mut bases = BTreeMap::new();
    for part in &manifest.bases {
        let missing = !exists(client, routes::FIND_BASE.at([&part.id]))?;
        if missing {
            let unclaimed = unclaimed.as_mut().map_err(|error| anyhow!("{error:#}"))?;
            let path = unpack(&mut source, &part.blob, unclaimed)
                .with_context(|| format!("cannot unpack the base image {}", part.blob.digest))?;
            ensure!(path.to_str().is_some(), "the home's path is not UTF-8");
            bases.insert(part.id.clone(), path);
        }
        tally.count(&part.blob, missing);
    }
    // Whatever the store had while we held the lock is there to stay.
    let mut unclaimed = unclaimed.ok().filter(|_| !bases.is_empty());
    let request = ImportRequest {
        layers: manifest.layers.iter().map(|part| part.id.parse()).collect::<Result<_, _>>()?,
        id: Some(config.id.parse().context("its config has no snapshot's id")?),
        name: arrival.name.clone().or(config.name),
        labels: config.labels,
        ttl_ms: None,
        bases: Some(bases),
    };
    let (reply, present) = loop {
        let present = first_missing(client, &manifest.layers)?;
        upload_all(client, &mut source, &manifest.layers[present..])?;
        let import = || client.call(routes::IMPORT_SNAPSHOT.at([]), &request);
        let reply = with_progress("checking the layers", import);
        // A layer that the store had may have been merged away meanwhile.
        let was_refused = matches!(reply, Err(Error::Api { .. }));
        if !was_refused || first_missing(client, &manifest.layers)? >= present {
            break (reply, present);
        }
    };
    for (index, part) in manifest.layers.iter().enumerate() {
        tally.count(&part.blob, index >= present);
    }
    // With no reply, the store may have the snapshot, and need its base images.
    if !matches!(reply, Err(Error::Api { .. })) {
        unclaimed.iter_mut().for_each(|unclaimed| unclaimed.paths.clear());
    }
    Ok(Moved { id: reply?.id, manifest: Blob::of(&document).digest, tally })
}

fn upload_all(client: &mut Client, source: &mut impl Source, layers: &[Part]) -> Result<()> {
    let total = layers.iter().map(|part| part.blob.size).fold(0, u64::saturating_add);
    with_meter("receiving layers", total, |meter| {
        layers.iter().try_for_each(|part| {
            source.get(&part.blob, |from| upload(client, &part.id, meter.watch(from)))
        })
    })
}

fn exists(client: &mut Client, target: Target<(), impl DeserializeOwned>) -> Result<bool> {
    match with_progress("asking what the store has", || client.call(target, &())) {
        Ok(_) => Ok(true),
        Err(error) if error.is(ErrorKind::NotFound) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// A store that has a layer has all that lies below it, though perhaps merged.
fn first_missing(client: &mut Client, layers: &[Part]) -> Result<usize> {
    for (index, part) in layers.iter().enumerate().rev() {
        if exists(client, routes::GET_LAYER.at([&part.id]))? {
            return Ok(index + 1);
        }
    }
    Ok(0)
}

fn upload(client: &mut Client, id: &str, mut from: impl Read) -> Result<()> {
    let mut piece = Vec::new();
    let mut offset = 0;
    while from.by_ref().take(PIECE).read_to_end(&mut piece)? > 0 {
        client.upload(routes::STAGE_LAYER.at([id, &offset.to_string()]), &piece)?;
        offset += piece.len();
        piece.clear();
    }
    Ok(())
}

/// The file is named after the blob, which is checked here, and not after the digest that the
/// manifest claims for the image. So no artifact can replace another's image.
fn unpack(source: &mut impl Source, blob: &Blob, unclaimed: &mut Unclaimed) -> Result<PathBuf> {
    let folder = folders::home()?.join("bases");
    let staged = with_meter("receiving a base image", blob.size, |meter| {
        source.get(blob, |from| {
            let staged = Staged::new(&folder)?;
            sparse::unpack(&mut meter.watch(from), &staged.file)?;
            Ok(staged)
        })
    })?;
    let path = folder.join(format!("{}.img", blob.digest.hex()));
    if !path.exists() {
        unclaimed.paths.push(path.clone());
    }
    staged.file.set_permissions(Permissions::from_mode(0o400))?;
    with_progress("syncing the base image", || staged.publish(&path))?;
    Ok(path)
}
