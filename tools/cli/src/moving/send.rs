//! From the monitor's store to a [`Sink`].

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use coppice_client::{Client, segment};
use coppice_rootfs::{Blob, MAX_DOCUMENT};
use serde::Deserialize;

use super::manifest::{Config, Manifest, Part};
use super::{Moved, Sink, Tally, base};
use crate::args::Departure;
use crate::output::with_meter;
use crate::sandbox;

/// How often to start again because a deleted snapshot was merged into one of the layers.
const ATTEMPTS: usize = 4;

#[derive(Deserialize)]
struct Listing {
    #[serde(flatten)]
    config: Config,
    layers: Vec<Layer>,
    bases: Vec<Base>,
}

#[derive(Deserialize, PartialEq)]
struct Layer {
    id: String,
    bytes: u64,
}

#[derive(Deserialize)]
struct Base {
    digest: String,
    /// Absent if the monitor finds no file with that digest.
    path: Option<PathBuf>,
    bytes: u64,
}

pub fn run(client: &mut Client, departure: &Departure, mut sink: impl Sink) -> Result<Moved> {
    let id = sandbox::persist(client, &departure.snapshot)?;
    let mut listing = list(client, &id)?;
    let (mut tally, mut bases) = (Tally::default(), Vec::new());
    for base in listing.bases.iter().filter(|_| !departure.no_base) {
        let (blob, moved) = send_base(base, &mut sink)?;
        tally.count(&blob, moved);
        bases.push(Part { id: base.digest.clone(), blob });
    }
    for _ in 0..ATTEMPTS {
        let layers = send_layers(client, &listing.layers, &mut sink, &mut tally);
        let before = std::mem::replace(&mut listing, list(client, &id)?);
        if before.layers != listing.layers {
            continue;
        }
        let layers = layers?;
        let config = serde_json::to_vec(&listing.config)?;
        let (config, _) = sink.put(|to| Ok(to.write_all(&config)?))?;
        let manifest = Manifest { config, bases, layers }.encode()?;
        ensure!(manifest.len() as u64 <= MAX_DOCUMENT, "it has too many layers for a manifest");
        sink.finish(&manifest)?;
        return Ok(Moved { id, manifest: Blob::of(&manifest).digest, tally });
    }
    bail!("its layers keep changing: try again when its ancestors are no longer being deleted")
}

fn list(client: &mut Client, id: &str) -> Result<Listing> {
    let reply = client.get(&format!("/v1/snapshots/{}/layers", segment(id)))?;
    serde_json::from_value(reply).context("cannot read the monitor's list of layers")
}

fn send_base(base: &Base, sink: &mut impl Sink) -> Result<(Blob, bool)> {
    let found = base.path.as_ref().with_context(|| {
        format!("no file here is the base image {} (--no-base leaves it out)", base.digest)
    })?;
    let path = found.display();
    let image = File::open(found)
        .with_context(|| format!("cannot open the base image {path} (--no-base leaves it out)"))?;
    with_meter("sending a base image", base.bytes, |meter| {
        sink.put(|to| {
            let packed = base::pack(&image, to, |offset| meter.set(offset));
            packed.with_context(|| format!("cannot pack the base image {path}"))
        })
    })
}

fn send_layers(
    client: &mut Client,
    layers: &[Layer],
    sink: &mut impl Sink,
    tally: &mut Tally,
) -> Result<Vec<Part>> {
    with_meter("sending layers", layers.iter().map(|layer| layer.bytes).sum(), |meter| {
        let send = |layer: &Layer| {
            let (blob, moved) = sink.put(|to| copy(client, layer, &mut meter.watch(to)))?;
            tally.count(&blob, moved);
            Ok(Part { id: layer.id.clone(), blob })
        };
        layers.iter().map(send).collect()
    })
}

fn copy(client: &mut Client, layer: &Layer, to: &mut impl Write) -> Result<()> {
    let mut offset = 0;
    while offset < layer.bytes {
        let piece = client.get_bytes(&format!("/v1/layers/{}/{offset}", segment(&layer.id)))?;
        ensure!(!piece.is_empty(), "the layer {} ends early", layer.id);
        to.write_all(&piece)?;
        offset += piece.len() as u64;
    }
    Ok(())
}
