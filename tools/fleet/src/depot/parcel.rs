//! A bundle as an OCI artifact. `docs/formats.md` specifies its manifest.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use coppice_api::{LayerId, SnapshotId, Subject};
use coppice_registry::MANIFEST_TYPE;
use coppice_rootfs::{Blob, Digest, MAX_DOCUMENT, is_hex};
use serde::{Deserialize, Serialize};

const RECORDS: &str = "application/vnd.coppice.bundle.v1";
pub const PAGES: &str = "application/vnd.coppice.layer.v1";
const STUB: &str = "application/vnd.coppice.stub.v1+lz4";
pub const BASE: &str = "application/vnd.coppice.base.v1+lz4";

const ID: &str = "coppice.id";
const LASTING: &str = "coppice.lasting";
const CURRENT: &str = "coppice.current";
/// It makes each tag's manifest unlike any other's, since a registry deletes by digest.
const TAG: &str = "coppice.tag";

/// The blobs of one sandbox or snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parcel {
    /// What it is of.
    pub subject: Subject,
    /// Those of its snapshots that stay until they are deleted.
    pub lasting: Vec<SnapshotId>,
    pub(super) records: Blob,
    pub(super) layers: Vec<ParcelLayer>,
    pub(super) bases: Vec<ParcelBase>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParcelLayer {
    pub id: LayerId,
    pub pages: Blob,
    pub stub: Blob,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParcelBase {
    /// What stores call it.
    pub digest: String,
    pub blob: Blob,
}

/// What a parcel's manifest says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    /// The parcel.
    pub parcel: Parcel,
    /// Its sandbox has not changed since.
    pub current: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    schema_version: u32,
    media_type: String,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    media_type: String,
    #[serde(flatten)]
    pub blob: Blob,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, blob: &Blob) -> Self {
        Self { media_type: media_type.into(), blob: blob.clone(), annotations: BTreeMap::new() }
    }

    fn named(media_type: &str, blob: &Blob, id: impl ToString) -> Self {
        Self { annotations: [(ID.into(), id.to_string())].into(), ..Self::new(media_type, blob) }
    }
}

impl Manifest {
    pub fn new(tag: &str, config: Descriptor, layers: Vec<Descriptor>) -> Self {
        let annotations = [(TAG.into(), tag.into())].into();
        Self { schema_version: 2, media_type: MANIFEST_TYPE.into(), config, layers, annotations }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let document = serde_json::to_vec(self)?;
        ensure!(document.len() as u64 <= MAX_DOCUMENT, "it has too many layers for a manifest");
        Ok(document)
    }
}

impl Published {
    pub(super) fn manifest(&self, tag: &str) -> Manifest {
        let Parcel { subject, lasting, records, layers, bases } = &self.parcel;
        let mut blobs = Vec::new();
        blobs.extend(bases.iter().map(|base| Descriptor::named(BASE, &base.blob, &base.digest)));
        for ParcelLayer { id, pages, stub } in layers {
            blobs.extend([Descriptor::new(PAGES, pages), Descriptor::named(STUB, stub, id)]);
        }
        let mut manifest = Manifest::new(tag, Descriptor::named(RECORDS, records, subject), blobs);
        let lasting: Vec<_> = lasting.iter().map(ToString::to_string).collect();
        manifest.annotations.insert(LASTING.into(), lasting.join(" "));
        manifest.annotations.insert(CURRENT.into(), self.current.to_string());
        manifest
    }

    pub(super) fn decode(document: &[u8]) -> Result<Self> {
        let Manifest { config, layers: blobs, annotations, .. } =
            serde_json::from_slice(document).context("it is not a manifest")?;
        let kind = &config.media_type;
        ensure!(kind == RECORDS, "this release does not read a manifest of {kind:.100}");
        let id_of = |it: &Descriptor| it.annotations.get(ID).cloned().context("a blob has no id");
        let mut bases = Vec::new();
        let mut layers = Vec::new();
        let mut pages = None;
        for descriptor in blobs {
            match descriptor.media_type.as_str() {
                BASE => {
                    let digest = id_of(&descriptor)?;
                    ensure!(is_hex(&digest, 64), "a disk image has no valid id");
                    bases.push(ParcelBase { digest, blob: descriptor.blob });
                }
                PAGES => pages = Some(descriptor.blob),
                STUB => layers.push(ParcelLayer {
                    id: id_of(&descriptor)?.parse()?,
                    pages: pages.take().context("a stub follows no layer")?,
                    stub: descriptor.blob,
                }),
                other => bail!("it has a blob that this release cannot read: {other:.100}"),
            }
        }
        let lasting = annotations.get(LASTING).into_iter().flat_map(|ids| ids.split_whitespace());
        let parcel = Parcel {
            subject: id_of(&config)?.parse()?,
            lasting: lasting.map(str::parse).collect::<Result<_, _>>()?,
            records: config.blob,
            layers,
            bases,
        };
        Ok(Self { parcel, current: annotations.get(CURRENT).is_some_and(|text| text == "true") })
    }
}

/// What a stub says of the blob that has its pages.
pub fn origin_of(pages: &Blob) -> String {
    format!("{}/{}", pages.digest, pages.size)
}

/// The blob that a stub's origin names.
pub fn origin_blob(origin: &str) -> Result<Blob> {
    let parse = |(digest, size): (&str, &str)| {
        Some(Blob { digest: Digest::try_from(digest.to_owned()).ok()?, size: size.parse().ok()? })
    };
    origin.split_once('/').and_then(parse).with_context(|| format!("{origin:?} names no blob"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn published(seeds: &[u64], current: bool) -> Published {
        let blob = |seed: u64| Blob::of(&seed.to_le_bytes());
        let layer = |&seed: &u64| ParcelLayer {
            id: LayerId(seed.into()),
            pages: blob(seed),
            stub: blob(!seed),
        };
        let parcel = Parcel {
            subject: "sb-0123456789abcdef".parse().unwrap(),
            lasting: seeds.iter().map(|&seed| SnapshotId::from_bits(seed)).collect(),
            records: blob(0),
            layers: seeds.iter().map(layer).collect(),
            bases: vec![ParcelBase { digest: "a".repeat(64), blob: blob(1) }],
        };
        Published { parcel, current }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_manifest_comes_back_and_no_damage_to_it_panics(
            seeds in proptest::collection::vec(any::<u64>(), 0..4),
            current: bool,
            place: usize,
            byte: u8,
        ) {
            let published = published(&seeds, current);
            let mut document = published.manifest("tag").encode().unwrap();
            prop_assert_eq!(Published::decode(&document).unwrap(), published);
            let place = place % document.len();
            prop_assert!(Published::decode(&document[..place]).is_err());
            document[place] = byte;
            if let Ok(Published { parcel, .. }) = Published::decode(&document) {
                prop_assert!(parcel.bases.iter().all(|base| is_hex(&base.digest, 64)));
            }
        }
    }
}
