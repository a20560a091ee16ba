//! The OCI image manifest of a snapshot, which `docs/moving.md` specifies.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use coppice_rootfs::{Blob, is_hex};
use serde::{Deserialize, Serialize};

pub const MEDIA_TYPE: &str = coppice_registry::MANIFEST_TYPE;
const CONFIG: &str = "application/vnd.coppice.snapshot.v1+json";
const LAYER: &str = "application/vnd.coppice.layer.v1";
const BASE: &str = "application/vnd.coppice.base.v1+lz4";
/// The annotation that holds the store's name for a layer or a base image.
const ID: &str = "coppice.id";

/// What the config blob holds.
#[derive(Serialize, Deserialize)]
pub struct Config {
    pub id: String,
    pub name: Option<String>,
    pub labels: Option<BTreeMap<String, String>>,
}

/// A layer or a base image.
#[derive(Debug, PartialEq)]
pub struct Part {
    /// What the store calls it: hex digits only.
    pub id: String,
    pub blob: Blob,
}

#[derive(Debug, PartialEq)]
pub struct Manifest {
    pub config: Blob,
    pub bases: Vec<Part>,
    /// Root first.
    pub layers: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    schema_version: u32,
    media_type: Option<String>,
    config: Descriptor,
    layers: Vec<Descriptor>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    #[serde(flatten)]
    pub blob: Blob,
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn new(media_type: &str, blob: Blob) -> Self {
        Self { media_type: media_type.into(), blob, annotations: None }
    }

    fn of(media_type: &str, part: &Part) -> Self {
        let annotations = Some([(ID.into(), part.id.clone())].into());
        Self { annotations, ..Self::new(media_type, part.blob.clone()) }
    }

    fn into_part(self, digits: usize) -> Result<Part> {
        let id = self.annotations.and_then(|mut all| all.remove(ID));
        let id = id.filter(|id| is_hex(id, digits));
        let id = id.with_context(|| format!("{} has no valid {ID}", self.blob.digest))?;
        Ok(Part { id, blob: self.blob })
    }
}

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bases = self.bases.iter().map(|part| Descriptor::of(BASE, part));
        let layers = self.layers.iter().map(|part| Descriptor::of(LAYER, part));
        Ok(serde_json::to_vec(&Document {
            schema_version: 2,
            media_type: Some(MEDIA_TYPE.into()),
            config: Descriptor::new(CONFIG, self.config.clone()),
            layers: bases.chain(layers).collect(),
        })?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let document: Document =
            serde_json::from_slice(bytes).context("it is not a snapshot's manifest")?;
        let kind = &document.config.media_type;
        ensure!(
            document.schema_version == 2 && kind == CONFIG,
            "it is not a snapshot that this release reads: its config is {kind:.100}"
        );
        let mut bases = Vec::new();
        let mut layers = Vec::new();
        for descriptor in document.layers {
            match descriptor.media_type.as_str() {
                BASE => bases.push(descriptor.into_part(64)?),
                LAYER => layers.push(descriptor.into_part(32)?),
                other => bail!("it has a layer that this release cannot read: {other:.100}"),
            }
        }
        ensure!(!layers.is_empty(), "its manifest lists no layer");
        Ok(Self { config: document.config.blob, bases, layers })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn manifest(layer: &str) -> Manifest {
        let part = |id: String| Part { blob: Blob::of(id.as_bytes()), id };
        let bases = vec![part("b".repeat(64))];
        let layers = vec![part(layer.into())];
        Manifest { config: Blob::of(b"{}"), bases, layers }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_hex_digits_come_back_as_a_layers_id(id in "[0-9a-f]{32}|[0-9a-f./]{32}|\\PC*") {
            let decoded = Manifest::decode(&manifest(&id).encode().unwrap()).ok();
            prop_assert_eq!(decoded, is_hex(&id, 32).then(|| manifest(&id)));
        }
    }
}
