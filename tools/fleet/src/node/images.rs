//! Images, whose golden snapshots are made once for the fleet.
//!
//! The first node to need one claims it in the catalogue, boots it and publishes it. The others start from
//! that. When the API server or the registry is away, a node boots its own instead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use coppice_api::reference::{in_full, is_reference};
use coppice_api::routes::{CREATE_SANDBOX, LIST_IMAGES};
use coppice_api::{
    CreateRequest, Error, ErrorKind, ImageInfo, Images, Result, SnapshotId, Subject, host,
};
use coppice_gateway::{DEFAULT_TENANT, coppice_program};
use coppice_rootfs::{Blob, Digest};

use super::tenant::Tenant;
use super::{Node, explain};
use crate::depot::Published;
use crate::members::{Golden, Image, Member};

const DEFAULT: &str = "default";
/// Half of the time for which a monitor keeps a snapshot that nothing uses.
const SETTLED_FOR: Duration = Duration::from_secs(300);
/// A claim that is older is taken over.
const MAKING_LIMIT: Duration = Duration::from_secs(900);
const POLL: Duration = Duration::from_millis(100);
/// For one image. A new one takes the place of the oldest.
const MOST_GOLDENS: usize = 64;
const CLAIM_TRIES: usize = 50;

impl Node {
    /// Has the request start from the fleet's golden snapshot, unless the monitor's own is to serve.
    pub(super) async fn use_fleets_image(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        wanted: &mut CreateRequest,
    ) -> Result<()> {
        let Some(image) = self.find_image(wanted.image.as_deref().unwrap_or(DEFAULT))? else {
            return Ok(());
        };
        let shape = CreateRequest {
            image: Some(image.name.clone()),
            vcpus: wanted.vcpus,
            memory_mib: wanted.memory_mib,
            disk_mib: wanted.disk_mib,
            ..CreateRequest::default()
        };
        let key = self.golden_key(&image, &shape)?;
        let _turn = tenant.fetches.get(key.clone()).close().await;
        let settled = tenant.memory.lock().goldens.get(&key).copied();
        let golden = match settled.filter(|(_, when)| when.elapsed() < SETTLED_FOR) {
            Some((None, _)) => None,
            Some((Some(id), _)) if tenant.has(Subject::Snapshot(id)).await? => Some(id),
            _ => {
                let golden = self.obtain_golden(tenant, &image.name, &key, &shape).await;
                let golden = golden.inspect_err(|error| {
                    tracing::warn!("{:?} is booted here: {error}", image.name)
                });
                let golden = golden.unwrap_or_default();
                if golden.is_none() {
                    self.pull(&image).await?;
                }
                let goldens = &mut tenant.memory.lock().goldens;
                goldens.retain(|_, (_, when)| when.elapsed() < SETTLED_FOR);
                goldens.insert(key, (golden, Instant::now()));
                golden
            }
        };
        wanted.image = Some(image.name);
        if let Some(id) = golden {
            let rest = std::mem::take(wanted);
            let snapshot = Some(id.to_string());
            *wanted = CreateRequest {
                snapshot,
                image: None,
                vcpus: None,
                memory_mib: None,
                disk_mib: None,
                ..rest
            };
        }
        Ok(())
    }

    /// This node's own, and those of the catalogue that it has not pulled.
    pub(super) async fn list_images(&self) -> Result<Images> {
        let mut images = self.local_images().await?;
        for image in self.members().images.iter().filter(|image| image.source.is_some()) {
            let source = image.source.as_deref().map(in_full);
            if !images.iter().any(|own| own.name == image.name && own.source == source) {
                images.retain(|own| own.name != image.name);
                images.push(ImageInfo { name: image.name.clone(), source, ..ImageInfo::default() });
            }
        }
        images.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Images { images })
    }

    fn find_image(&self, wanted: &str) -> Result<Option<Image>> {
        let source = is_reference(wanted).then(|| in_full(wanted));
        let is_meant = |image: &&Image| match &source {
            Some(_) => image.source.as_deref().map(in_full) == source,
            None => image.name == wanted,
        };
        match self.members().images.iter().find(is_meant) {
            None if source.is_some() => Err(ErrorKind::NotFound.because(format_args!(
                "there is no image {wanted:?}: the fleet's operator can add it to the chart's images"
            ))),
            found => Ok(found.cloned()),
        }
    }

    /// The default image's file names the kernel and the init, which every image boots with, by their hashes.
    fn golden_key(&self, image: &Image, shape: &CreateRequest) -> Result<String> {
        let release = std::fs::read_to_string(self.home.join("images/default.json"));
        let release = release.map_err(host("read the default image"))?;
        let all = serde_json::json!([
            env!("CARGO_PKG_VERSION"),
            release,
            self.flags.monitor_flags,
            image.source,
            shape
        ]);
        Ok(Blob::of(all.to_string().as_bytes()).digest.hex()[..32].into())
    }

    /// Gives `None` if this node is its maker.
    async fn obtain_golden(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        name: &str,
        key: &str,
        shape: &CreateRequest,
    ) -> Result<Option<SnapshotId>> {
        let mut tries = 0;
        while tries < CLAIM_TRIES {
            let members = self.members();
            let image = self.find_image(name)?.ok_or_else(|| Error::missing("image", name))?;
            match image.goldens.get(key) {
                Some(Golden { maker, digest: Some(_), .. }) if *maker == self.store => {
                    return Ok(None);
                }
                Some(Golden { digest: Some(digest), .. }) => {
                    return self.fetch_golden(tenant, digest.clone()).await.map(Some);
                }
                Some(Golden { maker, claimed, .. })
                    if *maker != self.store
                        && members.get(*maker).is_some_and(Member::is_ready)
                        && now().saturating_sub(*claimed) < MAKING_LIMIT.as_secs() => {}
                _ => {
                    let claim = Golden { maker: self.store, claimed: now(), digest: None };
                    if self.set_golden(&image, key, Some(&claim)).await? {
                        tokio::spawn(self.clone().make_golden(
                            tenant.clone(),
                            image,
                            key.into(),
                            shape.clone(),
                        ));
                        return Ok(None);
                    }
                    tries += 1;
                }
            }
            tokio::time::sleep(POLL).await;
        }
        Err(ErrorKind::Unavailable.because("the catalogue keeps changing"))
    }

    async fn fetch_golden(&self, tenant: &Tenant, digest: Digest) -> Result<SnapshotId> {
        tenant.measure().await?;
        let store = tenant.store.clone();
        self.with_depot(move |depot| {
            let parcel = depot.shared_parcel(&digest)?;
            let Subject::Snapshot(id) = parcel.subject else {
                anyhow::bail!("{digest} is no snapshot")
            };
            depot.fetch(&store, &parcel, &depot.shared)?.unbundle()?;
            Ok(id)
        })
        .await
    }

    /// Publishes it, or else gives the claim back.
    async fn make_golden(
        self: Arc<Self>,
        tenant: Arc<Tenant>,
        image: Image,
        key: String,
        shape: CreateRequest,
    ) {
        let published = self.publish_golden(&tenant, &image, &key, shape).await;
        let published = published
            .inspect_err(|error| tracing::warn!("cannot publish {:?}: {error}", image.name));
        let golden = published.ok().map(|digest| Golden {
            maker: self.store,
            claimed: now(),
            digest: Some(digest),
        });
        for _ in 0..CLAIM_TRIES {
            let Ok(Some(latest)) = self.find_image(&image.name) else { return };
            let is_done = latest.goldens.get(&key).is_some_and(|it| it.digest.is_some());
            if is_done || self.set_golden(&latest, &key, golden.as_ref()).await.unwrap_or(false) {
                return;
            }
            tokio::time::sleep(super::TICK).await;
        }
    }

    async fn publish_golden(
        &self,
        tenant: &Tenant,
        image: &Image,
        key: &str,
        shape: CreateRequest,
    ) -> Result<Digest> {
        self.pull(image).await?;
        // It lasts only until the snapshot's id is known. The monitor keeps that for its next sandbox.
        let ttl_ms = Some(MAKING_LIMIT.as_millis() as u64);
        let request =
            CreateRequest { suspended: Some(true), ephemeral: Some(true), ttl_ms, ..shape };
        let scratch = tenant.monitor.call(CREATE_SANDBOX.at([]), &request).await?;
        tenant.delete(Subject::Sandbox(scratch.id)).await?;
        let id = scratch.snapshot.ok_or_else(|| Error::missing("golden snapshot", &image.name))?;
        let store = tenant.store.clone();
        let tag = format!("golden.{key}.{id}");
        self.with_depot(move |depot| {
            let parcel = depot.pack(&store, Subject::Snapshot(id), false, &depot.shared)?;
            depot.shared.publish(&tag, &Published { parcel, current: true })
        })
        .await
    }

    /// Returns false if the image has changed meanwhile.
    async fn set_golden(&self, image: &Image, key: &str, golden: Option<&Golden>) -> Result<bool> {
        let mut changes = BTreeMap::from([(key, golden)]);
        if image.goldens.len() >= MOST_GOLDENS && !image.goldens.contains_key(key) {
            let oldest = image.goldens.iter().min_by_key(|(_, golden)| golden.claimed);
            changes.extend(oldest.map(|(key, _)| (key.as_str(), None)));
        }
        self.cluster.set_goldens(image, changes).await.map_err(explain)
    }

    /// Makes sure that the monitors can boot it.
    async fn pull(&self, image: &Image) -> Result<()> {
        let Some(source) = image.source.as_deref().map(in_full) else { return Ok(()) };
        let _turn = self.pulling.lock().await;
        let is_it =
            |own: &ImageInfo| own.name == image.name && own.source.as_ref() == Some(&source);
        if self.local_images().await?.iter().any(is_it) {
            return Ok(());
        }
        let mut pull = tokio::process::Command::new(coppice_program().map_err(explain)?);
        pull.args(["image", "pull", &format!("--name={}", image.name)]);
        pull.args(self.flags.plain_http.then_some("--plain-http")).args(["--", &source]);
        let output =
            pull.kill_on_drop(true).output().await.map_err(host("run `coppice image pull`"))?;
        if output.status.success() {
            return Ok(());
        }
        let log = String::from_utf8_lossy(&output.stderr);
        Err(ErrorKind::Host
            .because(log.lines().last().unwrap_or_default().trim_start_matches("coppice: ")))
    }

    async fn local_images(&self) -> Result<Vec<ImageInfo>> {
        Ok(self.admit_tenant(DEFAULT_TENANT)?.monitor.call(LIST_IMAGES.at([]), &()).await?.images)
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
