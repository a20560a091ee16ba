//! The gateway's side: the whole fleet as one monitor for each tenant, on a socket of this process.
//!
//! A request goes to the node that has its sandbox. One that no node has begun on is tried again for a
//! while, so a move or a restart is only a pause.

mod create;
mod leases;
mod lists;
mod locate;
mod operands;
mod replay;

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use coppice_api::routes::Operation;
use coppice_api::{Error, ErrorKind, Result};
use coppice_gateway::body::{self, Request, Response};
use coppice_gateway::{Keys, Monitors, fault, segments};
use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::net::UnixListener;

use crate::cluster::{self, Catalogue, Cluster, View};
use crate::members::{Members, StoreId};
use crate::messages::{FENCE, LEASES, TENANT};
use crate::peer::{Peers, parse_header};
use crate::server::{converse, serve_peers};
use crate::sparse_cache;
use crate::tls::Identity;
use leases::{HeldLease, Leases};
use replay::Replay;

/// How long a request waits for a node that it needs.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(200);
const ROUTES_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 20).unwrap();

#[derive(clap::Args)]
#[group(id = "router")]
pub struct Flags {
    /// This pod's address
    #[arg(long, value_name = "IP", env = "COPPICE_POD_IP")]
    pod_ip: IpAddr,
    /// The folder with the gateways' ca.crt, tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    certificates: PathBuf,
}

struct Router {
    view: View,
    peers: Peers,
    /// Where each tenant's ids and names were last found.
    routes: Mutex<LruCache<String, StoreId>>,
    leases: Arc<Leases>,
    /// When the latest store came that it has ever known.
    latest_entry: AtomicI64,
}

/// One request of one tenant's.
struct Errand<'a> {
    router: &'a Router,
    tenant: &'a str,
    deadline: Instant,
}

/// The tenants' sockets.
pub struct Sockets {
    router: Arc<Router>,
    folder: PathBuf,
    keys: Keys,
    runtime: tokio::runtime::Handle,
    listening: Mutex<HashSet<String>>,
}

/// Returns once the nodes are known.
pub async fn start(fleet: &cluster::Flags, flags: Flags, home: &Path) -> anyhow::Result<Sockets> {
    let Identity { acceptor, connector } = Identity::read(&flags.certificates)?;
    let (sender, view) = tokio::sync::watch::channel(Arc::default());
    let router = Arc::new(Router {
        view,
        peers: Peers::new(connector),
        routes: sparse_cache(ROUTES_REMEMBERED).into(),
        leases: Arc::default(),
        latest_entry: AtomicI64::new(0),
    });
    // Before the first list, so that no fence falls between the two.
    let theirs = router.clone();
    serve_peers(flags.pod_ip, acceptor, move |request, _| {
        let router = theirs.clone();
        async move { router.answer_node(request).await.unwrap_or_else(|error| fault(&error)) }
    })?;
    let mut latest = Cluster::connect(fleet).await?.watch(Catalogue::Ignored).await;
    let theirs = router.clone();
    let pass_on = move |members: Arc<Members>| {
        theirs.peers.follow(&members);
        let latest_entry = members.latest_entry();
        sender.send_replace(members);
        theirs.latest_entry.fetch_max(latest_entry, Ordering::Relaxed);
    };
    pass_on(latest.borrow().clone());
    tokio::spawn(async move {
        while latest.changed().await.is_ok() {
            pass_on(latest.borrow_and_update().clone());
        }
    });

    let folder = home.join("sockets");
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot create {folder:?}"))?;
    let runtime = tokio::runtime::Handle::current();
    Ok(Sockets { router, folder, keys: Keys::of(home), runtime, listening: Mutex::default() })
}

impl Sockets {
    fn path(&self, tenant: &str) -> PathBuf {
        self.folder.join(tenant)
    }

    fn listen(&self, tenant: &str) -> anyhow::Result<()> {
        let mut listening = self.listening.lock();
        if listening.contains(tenant) {
            return Ok(());
        }
        let path = self.path(tenant);
        // An earlier process may have left one.
        let _ = fs::remove_file(&path);
        let _runtime = self.runtime.enter();
        let listener =
            UnixListener::bind(&path).with_context(|| format!("cannot create {path:?}"))?;
        tokio::spawn(self.router.clone().serve(tenant.into(), listener));
        listening.insert(tenant.into());
        Ok(())
    }
}

impl Monitors for Sockets {
    /// It listens from the first mention, since any tenant may have sandboxes already.
    fn socket(&self, tenant: &str) -> PathBuf {
        // `start` meets the same cause, and reports it.
        let _ = self.listen(tenant);
        self.path(tenant)
    }

    fn start(&self, tenant: &str, _: &[String]) -> anyhow::Result<()> {
        self.listen(tenant)
    }

    fn exists(&self, tenant: &str) -> bool {
        self.keys.has_tenant(tenant)
    }

    fn moves_sandboxes(&self) -> bool {
        true
    }
}

impl Router {
    async fn serve(self: Arc<Self>, tenant: Arc<str>, listener: UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            let router = self.clone();
            let tenant = tenant.clone();
            let lease = Arc::new(Mutex::new(None));
            tokio::spawn(converse(stream, move |request| {
                let router = router.clone();
                let tenant = tenant.clone();
                let lease = lease.clone();
                async move {
                    let errand = Errand {
                        router: &router,
                        tenant: &tenant,
                        deadline: Instant::now() + PATIENCE,
                    };
                    errand.run(request, &lease).await.unwrap_or_else(|error| fault(&error))
                }
            }));
        }
    }

    async fn answer_node(&self, request: Request) -> Result<Response> {
        match request.uri().path() {
            path if path == FENCE.path => {
                self.peers.fence(FENCE.read(request).await?);
                Ok(FENCE.reply(&()))
            }
            path if path == LEASES.path => {
                let tenant: String = parse_header(request.headers(), TENANT).unwrap_or_default();
                Ok(LEASES.reply(&self.leases.terms(&tenant, &LEASES.read(request).await?)))
            }
            path => Err(Error::missing("route", path)),
        }
    }
}

impl Errand<'_> {
    async fn run(&self, request: Request, lease: &Mutex<Option<HeldLease>>) -> Result<Response> {
        use Operation::*;
        let path = segments(request.uri());
        let operation = Operation::find(request.method().as_str(), &path);
        let operation = operation.ok_or_else(|| Error::missing("route", request.uri().path()))?;
        let parameters = operation.parameters(&path);
        let id = parameters.first().copied().unwrap_or_default();
        let is_read_here =
            matches!(operation, CreateSandbox | Fork | Rollback | Adopt | Diff | Patch | Lease);
        let request = Replay::of(request, is_read_here).await?;
        let found = |value: serde_json::Value| body::json(StatusCode::OK, &value);

        match operation {
            CreateSandbox => self.create(request).await,
            Fork => self.fork(id, request).await,
            Rollback | Adopt | Diff | Patch => self.with_operands(operation, id, request).await,
            FindSnapshot => self.find_snapshot_of(id, parameters[1], request).await,

            GetSandbox | UpdateSandbox | DeleteSandbox | Detach | Exec | StartProcess
            | ListProcesses | RemoveProcess | SignalProcess | Attach | ReadLogs | RunCode
            | CallTool | ReadFile | WriteFile | RemoveFile | ListFiles | StatFile | WaitForPort
            | Connect | SetNetwork | Checkpoint | Suspend | Verify | Console => {
                let (_, response) = self.deliver(id, &request).await?;
                Ok(request.relay(response))
            }

            GetSnapshot => Ok(body::json(StatusCode::OK, &self.find_snapshot(id).await?.1)),
            Persist => self.persist(id, request).await,
            DeleteSnapshot => self.delete_snapshot(id).await.map(|()| body::no_content()),
            ListSandboxes => self.list_sandboxes(request.target()).await.map(found),
            ListSnapshots => self.list_snapshots().await.map(found),
            ListImages => self.list_images().await.map(found),
            ReadAudit => self.read_audit(request.target()).await.map(found),
            StoreUsage => self.usage().await.map(found),
            Lease => {
                let info =
                    self.router.leases.hold(self.tenant, request.json()?, &mut lease.lock())?;
                Ok(body::json(StatusCode::OK, &info))
            }

            CreateVolume | ListVolumes | GetVolume | DeleteVolume | SetSecret | ListSecrets
            | DeleteSecret => Err(create::only_on_one_host()),
            Metrics | ExportDrive | ImportSnapshot | ListLayers | GetLayer | ReadLayer
            | StageLayer | ListBases | FindBase | CheckStore | BackUp | Shutdown | Inventory
            | Bundle | Unbundle | Wake | Supply => {
                Err(ErrorKind::Forbidden.because("in a fleet, each node does that for itself"))
            }
        }
    }

    fn members(&self) -> Arc<Members> {
        self.router.view.borrow().clone()
    }

    /// Waits before another try, or gives up with `cause`.
    async fn pause(&self, cause: impl Into<Error>) -> Result<()> {
        let cause = cause.into();
        if Instant::now() >= self.deadline {
            return Err(cause);
        }
        tokio::time::sleep(RETRY).await;
        Ok(())
    }
}
