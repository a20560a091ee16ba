//! The documents that describe an image: indexes, its manifest and its config.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::blob::{Blob, Blobs, Digest, read_document};

/// The media types of indexes and manifests, OCI's and Docker's, as an `Accept` header lists them.
pub const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const CONFIG_TYPES: [&str; 3] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    // What early versions of Docker pushed.
    "application/octet-stream",
];
/// The annotations that name an image in a layout, the fuller first.
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
const MAX_NESTING: usize = 4;
const MAX_LAYERS: usize = 1024;

pub struct Layer {
    pub blob: Blob,
    /// The digest of its tar archive, without compression.
    pub diff_id: Digest,
}

/// An image for Linux on x86-64, whose layers have not been read yet.
pub struct Image {
    /// The digest of its config, which Docker shows as its id.
    pub id: Digest,
    /// Its `ENV`.
    pub env: BTreeMap<String, String>,
    /// Its `WORKDIR`, which its disk has even if no layer does.
    pub cwd: String,
    /// Its `USER`.
    pub user: Option<String>,
    /// Its `ENTRYPOINT`.
    pub entrypoint: Option<Vec<String>>,
    /// Its `CMD`.
    pub cmd: Option<Vec<String>>,
    /// Its `SHELL`.
    pub shell: Option<Vec<String>>,
    pub(crate) layers: Vec<Layer>,
}

/// An index or a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    schema_version: Option<u32>,
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    media_type: Option<String>,
    #[serde(flatten)]
    pub blob: Blob,
    pub platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
pub struct Platform {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Rootfs {
    r#type: Option<String>,
    diff_ids: Option<Vec<Digest>>,
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json))
}

impl Platform {
    fn name(&self) -> String {
        let part = |part: &Option<String>, default: &str| {
            format!("{:.40}", part.as_deref().filter(|part| !part.is_empty()).unwrap_or(default))
        };
        format!("{}/{}", part(&self.os, "linux"), part(&self.architecture, "amd64"))
    }

    fn is_ours(&self) -> bool {
        matches!(&*self.name(), "linux/amd64" | "linux/x86_64")
    }
}

impl Descriptor {
    /// An index may list anything else too, which is to be passed over.
    pub fn is_manifest(&self) -> bool {
        self.media_type
            .as_deref()
            .is_none_or(|kind| MANIFEST_TYPES.split(", ").any(|it| it == kind))
    }

    pub fn names(&self) -> Vec<String> {
        NAMES.iter().filter_map(|&key| self.annotations.as_ref()?.get(key).cloned()).collect()
    }
}

/// The manifest for this platform. Of several, it takes the one that asks the least of the CPU.
pub fn for_platform<'a>(listed: &[&'a Descriptor]) -> Result<&'a Blob> {
    let rank = |listed: &&&Descriptor| match &listed.platform {
        Some(platform) => (0, platform.variant.clone()),
        None => (1, None),
    };
    let usable =
        listed.iter().filter(|listed| listed.platform.as_ref().is_none_or(Platform::is_ours));
    let best = usable.min_by_key(rank).with_context(|| {
        let platforms = listed.iter().filter_map(|listed| listed.platform.as_ref());
        let platforms: BTreeSet<_> = platforms.map(Platform::name).take(50).collect();
        format!("it has no image for linux/amd64, only for {platforms:?}")
    })?;
    Ok(&best.blob)
}

impl Image {
    /// The one with no files, which a Dockerfile calls `scratch`.
    pub fn empty() -> Result<Self> {
        Self::new(br#"{"rootfs": {}}"#, 0, |_, _| bail!("it has no layers"))
    }

    /// Follows an index or a manifest to the image.
    pub fn resolve(blobs: &mut impl Blobs, document: &[u8]) -> Result<Self> {
        let decode = |json: &[u8]| parse::<Document>(json).context("its manifest is not valid");
        let mut document = decode(document)?;
        for _ in 0..MAX_NESTING {
            let Some(listed) = &document.manifests else {
                return Self::of_manifest(blobs, document);
            };
            let next =
                for_platform(&listed.iter().filter(|it| it.is_manifest()).collect::<Vec<_>>())?;
            document = decode(&blobs.listed(next).context("its manifest")?)?;
        }
        bail!("its indexes are nested over {MAX_NESTING} deep")
    }

    fn of_manifest(blobs: &mut impl Blobs, manifest: Document) -> Result<Self> {
        let current = manifest.schema_version != Some(1);
        ensure!(current, "its manifest is of Docker's schema 1: push it again with a newer tool");
        let config = manifest.config.context("its manifest names no config")?;
        match config.media_type.as_deref() {
            Some(kind) if kind.starts_with("application/vnd.coppice.") => {
                bail!("it is a snapshot, not an image: use `coppice pull` or `coppice import`")
            }
            Some(kind) if !CONFIG_TYPES.contains(&kind) => {
                bail!("it is not a container image: its config is {kind:.100}")
            }
            _ => {}
        }
        let layers = manifest.layers.unwrap_or_default();
        for kind in layers.iter().filter_map(|layer| layer.media_type.as_deref()) {
            ensure!(kind.contains(".tar"), "it has a layer that is no tar archive: {kind:.100}");
            ensure!(!kind.ends_with("+encrypted"), "its layers are encrypted");
        }
        let config = blobs.get(&config.blob, |from| read_document(from)).context("its config")?;
        Self::new(&config, layers.len(), |index, _| Ok(layers[index].blob.clone()))
    }

    /// `blob` gives each of the `count` layers, by its index and its diff_id.
    pub(crate) fn new(
        json: &[u8],
        count: usize,
        mut blob: impl FnMut(usize, &Digest) -> Result<Blob>,
    ) -> Result<Self> {
        let Config { platform, config, rootfs } = parse(json).context("its config is not valid")?;
        ensure!(platform.is_ours(), "it is for {}, not linux/amd64", platform.name());
        let kind = rootfs.r#type.as_deref().unwrap_or("layers");
        ensure!(kind == "layers", "its root file system is of the unknown type {kind:.100}");
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        let listed = diff_ids.len();
        ensure!(listed == count, "its manifest has {count} layers, and its config {listed}");
        ensure!(count <= MAX_LAYERS, "it has over {MAX_LAYERS} layers");
        let layer = |(index, diff_id)| Ok(Layer { blob: blob(index, &diff_id)?, diff_id });

        let Settings { env, working_dir, user, entrypoint, cmd, shell } =
            config.unwrap_or_default();
        let pairs = env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let pairs = pairs.filter(|(name, _)| !name.is_empty());
        Ok(Self {
            id: Blob::of(json).digest,
            env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
            cwd: format!("/{}", working_dir.unwrap_or_default().trim_start_matches('/')),
            user: user.filter(|user| !user.is_empty()),
            entrypoint,
            cmd,
            shell,
            layers: diff_ids.into_iter().enumerate().map(layer).collect::<Result<_>>()?,
        })
    }
}
