//! From the monitor's store to a [`Sink`].

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use coppice_api::{BaseImage, LayerInfo, routes};
use coppice_client::Client;
use coppice_registry::sparse;
use coppice_rootfs::{Blob, MAX_DOCUMENT};

use super::manifest::{Config, Manifest, Part};
use super::{Moved, Sink, Tally};
use crate::flags::Departure;
use crate::output::with_meter;
use crate::sandbox;

/// How often to start again because a deleted snapshot was merged into one of the layers.
const ATTEMPTS: usize = 4;

pub fn run(client: &mut Client, departure: &Departure, mut sink: impl Sink) -> Result<Moved> {
    let id = sandbox::persist(client, &departure.snapshot)?;
    let list = |client: &mut Client| client.call(routes::LIST_LAYERS.at([&id.to_string()]), &());
    let mut listing = list(client)?;
    let mut tally = Tally::default();
    let mut bases = Vec::new();
    for base in listing.bases.iter().filter(|_| !departure.no_base) {
        let (blob, moved) = send_base(base, &mut sink)?;
        tally.count(&blob, moved);
        bases.push(Part { id: base.digest.clone(), blob });
    }
    for _ in 0..ATTEMPTS {
        let layers = send_layers(client, &listing.layers, &mut sink, &mut tally);
        let before = std::mem::replace(&mut listing, list(client)?);
        if before.layers != listing.layers {
            continue;
        }
        let layers = layers?;
        let config =
            Config { id: id.to_string(), name: listing.name, labels: Some(listing.labels) };
        let config = serde_json::to_vec(&config)?;
        let (config, _) = sink.put(|to| Ok(to.write_all(&config)?))?;
        let manifest = Manifest { config, bases, layers }.encode()?;
        ensure!(manifest.len() as u64 <= MAX_DOCUMENT, "it has too many layers for a manifest");
        sink.finish(&manifest)?;
        return Ok(Moved { id, manifest: Blob::of(&manifest).digest, tally });
    }
    bail!("its layers keep changing: try again when its ancestors are no longer being deleted")
}

fn send_base(base: &BaseImage, sink: &mut impl Sink) -> Result<(Blob, bool)> {
    let found = base.path.as_ref().with_context(|| {
        format!("no file here is the base image {} (--no-base leaves it out)", base.digest)
    })?;
    let path = found.display();
    let image = File::open(found)
        .with_context(|| format!("cannot open the base image {path} (--no-base leaves it out)"))?;
    with_meter("sending a base image", base.bytes, |meter| {
        sink.put(|to| {
            let packed = sparse::pack(&image, to, |offset| meter.set(offset));
            packed.with_context(|| format!("cannot pack the base image {path}"))
        })
    })
}

fn send_layers(
    client: &mut Client,
    layers: &[LayerInfo],
    sink: &mut impl Sink,
    tally: &mut Tally,
) -> Result<Vec<Part>> {
    with_meter("sending layers", layers.iter().map(|layer| layer.bytes).sum(), |meter| {
        let send = |layer: &LayerInfo| {
            let (blob, moved) = sink.put(|to| copy(client, layer, &mut meter.watch(to)))?;
            tally.count(&blob, moved);
            Ok(Part { id: layer.id.to_string(), blob })
        };
        layers.iter().map(send).collect()
    })
}

fn copy(client: &mut Client, layer: &LayerInfo, to: &mut impl Write) -> Result<()> {
    let mut offset = 0;
    while offset < layer.bytes {
        let target = routes::READ_LAYER.at([&layer.id.to_string(), &offset.to_string()]);
        let piece = client.download(target, usize::MAX)?;
        ensure!(!piece.is_empty(), "the layer {} ends early", layer.id);
        to.write_all(&piece)?;
        offset += piece.len() as u64;
    }
    Ok(())
}
