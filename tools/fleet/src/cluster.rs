//! All that is asked of Kubernetes.
//!
//! Each store has a Lease, which is never renewed: whether its pod lives is the kubelet's to say. The Lease
//! is written when the store is made, when it is given up, and when it has been replaced.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_api::NodeNumber;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams,
};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::members::{Golden, Image, Member, Members, Pod, Standing, StoreId};

const GROUP: &str = "coppice.internal";
const FLEET: &str = "coppice.internal/fleet";
const COMPONENT: &str = "app.kubernetes.io/component";
const CORDONED: &str = "coppice.internal/cordoned";
const RESCUER: &str = "coppice.internal/rescuer";
const REPLACED: &str = "coppice.internal/replaced";

const PATIENCE: Duration = Duration::from_secs(10);
/// A watch that has broken waits for this long, and up to as long again.
const REWATCH: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "cluster")]
pub struct Flags {
    /// The name of the fleet's Helm release
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        env = "COPPICE_FLEET",
        default_value = "coppice"
    )]
    fleet: String,
    /// Its namespace [default: that of the current context]
    #[arg(long, short, global = true, value_name = "NAME")]
    namespace: Option<String>,
}

#[derive(Clone)]
pub struct Cluster {
    fleet: String,
    client: Client,
    pods: Api<core::Pod>,
    leases: Api<Lease>,
    images: Api<DynamicObject>,
}

/// The latest [`Members`], which stay as they are while the API server is away.
pub type View = watch::Receiver<Arc<Members>>;

/// Whether to follow the catalogue of images too.
#[derive(Clone, Copy, PartialEq)]
pub enum Catalogue {
    Watched,
    Ignored,
}

enum Listing {
    Pods(Vec<PodFacts>),
    Leases(Vec<Member>),
    Images(Vec<Image>),
}

#[derive(Clone)]
struct PodFacts {
    name: String,
    is_gateway: bool,
    pod: Pod,
}

impl Cluster {
    /// As a pod's service account, or else as kubectl would.
    pub async fn connect(flags: &Flags) -> Result<Self> {
        let client = Client::try_default().await.context("cannot find a Kubernetes cluster")?;
        let namespace = flags.namespace.as_deref().unwrap_or(client.default_namespace());
        let image = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", "SandboxImage"));
        Ok(Self {
            fleet: flags.fleet.clone(),
            pods: Api::namespaced(client.clone(), namespace),
            leases: Api::namespaced(client.clone(), namespace),
            images: Api::namespaced_with(client.clone(), namespace, &image),
            client,
        })
    }

    /// Returns once each kind has been listed, however long that takes.
    pub async fn watch(&self, catalogue: Catalogue) -> View {
        let mut listings = vec![
            self.follow(&self.pods, pod_facts).map(Listing::Pods).boxed(),
            self.follow(&self.leases, member).map(Listing::Leases).boxed(),
        ];
        if catalogue == Catalogue::Watched {
            listings.push(self.follow(&self.images, image).map(Listing::Images).boxed());
        }
        let mut listings = stream::select_all(listings);
        let (sender, mut view) = watch::channel(Arc::default());
        tokio::spawn(async move {
            let mut pods = None;
            let mut leases = None;
            let mut images = (catalogue == Catalogue::Ignored).then(Vec::new);
            while let Some(listing) = listings.next().await {
                match listing {
                    Listing::Pods(all) => pods = Some(all),
                    Listing::Leases(all) => leases = Some(all),
                    Listing::Images(all) => images = Some(all),
                }
                if let (Some(pods), Some(leases), Some(images)) = (&pods, &leases, &images) {
                    sender.send_replace(Arc::new(join(pods, leases.clone(), images.clone())));
                }
            }
        });
        // The sender lasts as long as the process.
        let _ = view.changed().await;
        view
    }

    /// The nodes and gateways as they are now.
    pub async fn list(&self) -> Result<Members> {
        let ours = ListParams::default().labels(&self.selector());
        let pods: Vec<_> =
            soon(self.pods.list(&ours)).await?.iter().filter_map(pod_facts).collect();
        let leases = soon(self.leases.list(&ours)).await?.iter().filter_map(member).collect();
        Ok(join(&pods, leases, Vec::new()))
    }

    /// Makes a store's Lease, unless it has one.
    pub async fn enter(&self, store: StoreId, node: &str) -> Result<()> {
        let lease = serde_json::from_value(json!({
            "metadata": {"name": self.lease_name(store), "labels": {FLEET: self.fleet}},
            "spec": {"holderIdentity": node},
        }))?;
        unless_taken(soon(self.leases.create(&PostParams::default(), &lease)).await).map(drop)
    }

    /// Removes a store's Lease.
    pub async fn leave(&self, store: StoreId) -> Result<()> {
        let name = self.lease_name(store);
        soon(self.leases.delete_opt(&name, &DeleteParams::default())).await.map(drop)
    }

    /// Gives a store up, or takes its rescue over. Returns false if its Lease has changed meanwhile.
    pub async fn claim_rescue(&self, lost: &Member, rescuer: StoreId) -> Result<bool> {
        self.annotate(lost, json!({RESCUER: rescuer})).await
    }

    /// The same for the end of that rescue.
    pub async fn finish_rescue(&self, lost: &Member) -> Result<bool> {
        self.annotate(lost, json!({REPLACED: "true"})).await
    }

    /// Sets or, with `None`, removes golden snapshots. Returns false if the image has changed meanwhile.
    pub async fn set_goldens(
        &self,
        image: &Image,
        goldens: BTreeMap<&str, Option<&Golden>>,
    ) -> Result<bool> {
        let patch =
            json!({"metadata": {"resourceVersion": image.version}, "status": {"goldens": goldens}});
        let patch = Patch::Merge(patch);
        unless_taken(
            soon(self.images.patch_status(&image.object, &PatchParams::default(), &patch)).await,
        )
    }

    pub async fn set_cordoned(&self, node: &str, is_cordoned: bool) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {CORDONED: is_cordoned.then_some("true")}}});
        soon(self.pods.patch(node, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
    }

    /// Gets JSON from a pod, through the API server.
    pub async fn ask_pod<T: DeserializeOwned>(
        &self,
        pod: &str,
        port: u16,
        path: &str,
    ) -> Result<T> {
        let url = format!("{}/{pod}:{port}/proxy{path}", self.pods.resource_url());
        soon(self.client.request(http::Request::get(url).body(Vec::new())?)).await
    }

    async fn annotate(&self, member: &Member, annotations: Value) -> Result<bool> {
        let patch =
            json!({"metadata": {"resourceVersion": member.version, "annotations": annotations}});
        let name = self.lease_name(member.store);
        unless_taken(
            soon(self.leases.patch(&name, &PatchParams::default(), &Patch::Merge(patch))).await,
        )
    }

    /// Gives all the objects of one kind, whenever any has changed.
    fn follow<K, T>(&self, api: &Api<K>, digest: fn(&K) -> Option<T>) -> BoxStream<'static, Vec<T>>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Clone + Send + 'static,
    {
        let events =
            watcher::watcher(api.clone(), watcher::Config::default().labels(&self.selector()));
        let events = events.filter_map(async |event| {
            if let Err(error) = &event {
                tracing::warn!("cannot follow the API server: {error}");
                tokio::time::sleep(REWATCH.mul_f64(1.0 + fastrand::f64())).await;
            }
            event.ok()
        });
        let mut known = BTreeMap::new();
        let listings = events.filter_map(move |event| {
            let is_whole = !matches!(event, Event::Init | Event::InitApply(_));
            match event {
                Event::Init => known.clear(),
                Event::InitApply(it) | Event::Apply(it) => {
                    drop(known.insert(it.name_any(), digest(&it)))
                }
                Event::Delete(it) => drop(known.remove(&it.name_any())),
                Event::InitDone => {}
            }
            std::future::ready(is_whole.then(|| known.values().flatten().cloned().collect()))
        });
        listings.boxed()
    }

    fn selector(&self) -> String {
        format!("{FLEET}={}", self.fleet)
    }

    fn lease_name(&self, store: StoreId) -> String {
        format!("{}-store-{store}", self.fleet)
    }
}

async fn soon<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(PATIENCE, request)
        .await
        .context("the API server does not answer")??)
}

/// False if another writer came first.
fn unless_taken<T>(written: Result<T>) -> Result<bool> {
    let Err(error) = written else { return Ok(true) };
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 409 => Ok(false),
        _ => Err(error),
    }
}

fn join(pods: &[PodFacts], mut all: Vec<Member>, images: Vec<Image>) -> Members {
    let by_name: BTreeMap<_, _> = pods.iter().map(|it| (&it.name, &it.pod)).collect();
    for member in &mut all {
        member.pod = by_name.get(&member.node).copied().cloned();
    }
    all.sort_by_key(|member| member.store);
    let gateways = pods.iter().filter(|it| it.is_gateway).filter_map(|it| it.pod.ip).collect();
    Members { all, gateways, images }
}

fn pod_facts(pod: &core::Pod) -> Option<PodFacts> {
    let status = pod.status.as_ref()?;
    // Its address may be another's by now.
    if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
        return None;
    }
    let mut conditions = status.conditions.iter().flatten();
    let facts = Pod {
        ip: status.pod_ip.as_ref().and_then(|ip| ip.parse::<IpAddr>().ok()),
        is_ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
        is_cordoned: pod.annotations().contains_key(CORDONED)
            || pod.metadata.deletion_timestamp.is_some(),
    };
    let is_gateway = pod.labels().get(COMPONENT).is_some_and(|it| it == "gateway");
    Some(PodFacts { name: pod.name_any(), is_gateway, pod: facts })
}

fn member(lease: &Lease) -> Option<Member> {
    let node = lease.spec.as_ref()?.holder_identity.clone()?;
    let standing = match lease.annotations().get(RESCUER) {
        _ if lease.annotations().contains_key(REPLACED) => Standing::Replaced,
        Some(rescuer) => Standing::Lost { rescuer: rescuer.parse().unwrap_or(StoreId(0)) },
        None => Standing::Alive,
    };
    Some(Member {
        store: lease.name_any().rsplit('-').next()?.parse().ok()?,
        number: NodeNumber::of_name(&node),
        node,
        pod: None,
        standing,
        entered: lease.creation_timestamp()?.0.as_second(),
        version: lease.resource_version()?,
    })
}

fn image(object: &DynamicObject) -> Option<Image> {
    let spec = &object.data["spec"];
    Some(Image {
        name: spec["name"].as_str()?.into(),
        source: spec["source"].as_str().map(Into::into),
        goldens: serde_json::from_value(object.data["status"]["goldens"].clone())
            .unwrap_or_default(),
        object: object.name_any(),
        version: object.resource_version()?,
    })
}
