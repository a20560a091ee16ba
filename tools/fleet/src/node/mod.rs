//! A node: one store for each tenant, under a monitor that knows nothing of the fleet.
//!
//! ```text
//!   start ─► rejoin ─► serve ──SIGTERM──► drain ─► leave
//!              ▲         │
//!              └─────────┘ given up for lost: the process ends, and the kubelet starts another
//! ```

mod api;
mod arrivals;
mod departures;
mod drain;
mod files;
mod forward;
mod gates;
mod images;
mod leases;
mod ledger;
mod rejoin;
mod replicas;
mod rescue;
mod status;
mod tenant;

use std::collections::HashMap;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use coppice_api::{Error, ErrorKind, Result};
use coppice_client::folders;
use coppice_gateway::{Config, DEFAULT_TENANT, Jailing, Launcher, LocalMonitors, tenant_name};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::{self, Catalogue, Cluster, View};
use crate::depot::{self, Depot};
use crate::members::{Members, StoreId};
use crate::peer::Peers;
use crate::server::serve_peers;
use crate::tls::Identity;
use gates::Gates;
use status::Metrics;
use tenant::Tenant;

/// How often a node looks whether there is anything to do.
const TICK: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "node")]
pub struct Flags {
    /// This pod's name
    #[arg(long, env = "COPPICE_POD_NAME")]
    name: String,
    /// This pod's address
    #[arg(long, value_name = "IP", env = "COPPICE_POD_IP")]
    pod_ip: IpAddr,
    /// The folder with the nodes' ca.crt, tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    certificates: PathBuf,
    /// HOST[:PORT]/PATH, under which the fleet's repositories are
    #[arg(long)]
    registry: String,
    /// Reach registries without TLS
    #[arg(long)]
    plain_http: bool,
    /// How many sandboxes run here at once, of all tenants together
    #[arg(long, value_name = "N", default_value = "256")]
    capacity: NonZeroUsize,
    /// The size of the cache of pages from the registry
    #[arg(long, value_name = "MIB", default_value_t = 8192)]
    cache_mib: u32,
    /// How long another node may be neither ready nor reachable before it is given up
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    lost_after: Duration,
    /// How long a drain waits for a sandbox's calls and connections before it ends them
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = humantime::parse_duration)]
    drain_patience: Duration,
    /// For each tenant's monitor
    #[arg(last = true)]
    monitor_flags: Vec<String>,
}

struct Node {
    flags: Flags,
    home: PathBuf,
    store: StoreId,
    cluster: Cluster,
    view: View,
    peers: Peers,
    depot: Arc<Depot>,
    config: Config,
    launcher: Arc<Launcher>,
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
    /// The tenants' names that gateways are giving to sandboxes.
    names: Gates<String>,
    is_terminating: AtomicBool,
    /// Read by whatever may add a sandbox or a snapshot, so that a drain can tell when none is coming.
    admissions: tokio::sync::RwLock<()>,
    drain: Mutex<drain::Progress>,
    /// Held while an image is pulled.
    pulling: tokio::sync::Mutex<()>,
    metrics: Metrics,
}

pub async fn run(fleet: &cluster::Flags, flags: Flags) -> anyhow::Result<()> {
    let Identity { acceptor, connector } = Identity::read(&flags.certificates)?;
    let probes = status::serve(flags.pod_ip)?;
    let cluster = Cluster::connect(fleet).await?;
    let view = cluster.watch(Catalogue::Watched).await;
    let node = Node::open(flags, cluster, view, Peers::new(connector))?.rejoin().await?;
    let node = Arc::new(node);
    for tenant in node.tenants() {
        node.resume_departures(&tenant).await?;
    }

    let mut terminate = signal(SignalKind::terminate())?;
    let theirs = node.clone();
    serve_peers(node.flags.pod_ip, acceptor, move |request, hang_up| {
        theirs.clone().answer(request, hang_up)
    })?;
    node.cluster.enter(node.store, &node.flags.name).await.context("cannot enter the fleet")?;
    probes.get_or_init(|| node.clone());
    tracing::info!(store = %node.store, "serving");
    node.repeat("take stock", Node::take_stock);
    node.repeat("copy to the registry", Node::replicate);
    node.repeat("renew leases", Node::renew_leases);
    node.repeat("look after the other nodes", rescue::Watch::default().job());
    node.repeat("drain", Node::drain_if_asked);
    node.repeat("tidy up", Node::tidy);

    tokio::select! {
        () = node.await_being_given_up() => bail!("this node has been given up for lost, and must start anew"),
        () = async { terminate.recv().await; node.leave().await } => Ok(()),
    }
}

impl Node {
    fn open(flags: Flags, cluster: Cluster, view: View, peers: Peers) -> anyhow::Result<Self> {
        let home = folders::home()?;
        let config = Config::read(&home)?;
        let monitors = LocalMonitors::start(
            &home,
            &monitor_flags(&flags, &config, DEFAULT_TENANT),
            Jailing::Never,
        )?;
        let depot = Depot::open(depot::Settings {
            registry: flags.registry.clone(),
            plain_http: flags.plain_http,
            node: flags.name.clone(),
            folder: home.join("depot"),
            cache_bytes: u64::from(flags.cache_mib) << 20,
        })?;
        let node = Self {
            store: rejoin::store_id(&home)?,
            launcher: Arc::new(Launcher::new(&home, monitors)?),
            metrics: Metrics::new(&depot.traffic),
            depot: Arc::new(depot),
            flags,
            home,
            cluster,
            view,
            peers,
            config,
            tenants: Mutex::default(),
            names: Gates::default(),
            is_terminating: AtomicBool::new(false),
            admissions: tokio::sync::RwLock::default(),
            drain: Mutex::default(),
            pulling: tokio::sync::Mutex::default(),
        };
        let others = files::names_in(&node.home.join(folders::TENANTS))?;
        for name in others.iter().filter(|name| tenant_name(name).is_ok()) {
            node.admit_tenant(name)?;
        }
        node.admit_tenant(DEFAULT_TENANT)?;
        Ok(node)
    }

    fn members(&self) -> Arc<Members> {
        self.view.borrow().clone()
    }

    fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.tenants.lock().values().cloned().collect()
    }

    /// The tenant, if it has ever had anything here.
    fn tenant(&self, name: &str) -> Option<Arc<Tenant>> {
        self.tenants.lock().get(name).cloned()
    }

    /// The same for one that is about to.
    fn admit_tenant(&self, name: &str) -> Result<Arc<Tenant>> {
        let mut tenants = self.tenants.lock();
        if let Some(tenant) = tenants.get(name) {
            return Ok(tenant.clone());
        }
        let flags = monitor_flags(&self.flags, &self.config, name);
        let tenant = Tenant::open(name, &self.home, self.launcher.clone(), flags, &self.depot);
        let tenant = Arc::new(tenant.map_err(explain)?);
        tenants.insert(name.into(), tenant.clone());
        Ok(tenant)
    }

    fn is_draining(&self) -> bool {
        self.is_terminating.load(Ordering::Relaxed)
            || self.members().get(self.store).is_some_and(|member| member.is_cordoned())
    }

    /// Names something of this store's in the registry.
    fn tag(&self, tenant: &Tenant, what: impl std::fmt::Display) -> String {
        format!("{}.{}.{what}", self.store, tenant.name)
    }

    /// Runs work that blocks. It goes on even if its caller gives up.
    async fn with_depot<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Depot) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let depot = self.depot.clone();
        let done = tokio::task::spawn_blocking(move || work(&depot)).await;
        done.map_err(coppice_api::host("run a thread"))?.map_err(explain)
    }

    /// A cause is logged when it first shows, and not at every tick.
    fn repeat<F>(
        self: &Arc<Self>,
        what: &'static str,
        job: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let node = self.clone();
        tokio::spawn(async move {
            let mut last_cause = None;
            loop {
                let cause = job(node.clone()).await.err().map(|error| error.to_string());
                if let Some(cause) = cause.as_ref().filter(|_| cause != last_cause) {
                    tracing::warn!("cannot {what}: {cause}");
                }
                last_cause = cause;
                tokio::time::sleep(TICK).await;
            }
        });
    }

    /// Apart from all that can wait for the network. It also starts a monitor that has ended.
    async fn take_stock(self: Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for tenant in self.tenants() {
            outcome = outcome.and(tenant.measure().await).and(tenant.inventory().await.map(drop));
        }
        outcome
    }

    async fn tidy(self: Arc<Self>) -> Result<()> {
        const EVERY: Duration = Duration::from_secs(3600);
        tokio::time::sleep(EVERY).await;
        for tenant in self.tenants() {
            tenant.receipts.remove_old().map_err(explain)?;
        }
        self.with_depot(|depot| Ok(depot.tidy()?)).await
    }

    /// Meanwhile it keeps its peers in step with the members.
    async fn await_being_given_up(&self) {
        let mut view = self.view.clone();
        let is_given_up = |members: &Arc<Members>| {
            self.peers.follow(members);
            members.get(self.store).is_some_and(|member| !member.is_alive())
        };
        // The sender lasts as long as the process.
        let _ = view.wait_for(is_given_up).await;
    }
}

/// A tenant's own quota comes before the node's.
fn monitor_flags(flags: &Flags, config: &Config, tenant: &str) -> Vec<String> {
    let mut all = config.allowance(tenant).monitor_flags();
    let ours = [format!("--node={}", flags.name), format!("--max-running={}", flags.capacity)];
    for flag in flags.monitor_flags.iter().chain(&ours) {
        let name = flag.split('=').next();
        if all.iter().all(|given| given.split('=').next() != name) {
            all.push(flag.clone());
        }
    }
    all
}

/// A monitor's refusal keeps its kind. Any other failure may pass.
fn explain(error: anyhow::Error) -> Error {
    let code = error.downcast_ref().and_then(coppice_client::Error::code);
    let kind = code.and_then(|code| serde_json::from_value(code.into()).ok());
    kind.unwrap_or(ErrorKind::Unavailable).because(format_args!("{error:#}"))
}
