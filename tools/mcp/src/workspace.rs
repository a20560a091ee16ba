//! A first sandbox with its forks and checkpoints, under the names that a model knows them by.
//!
//! Those names mean nothing elsewhere, so the model can reach nothing else that the monitor has: not
//! the user's sandbox with an open network, nor a snapshot with their secrets.
//!
//! The default workspace ends with this process. One that has a handle is wholly in the monitor, in
//! labels, so that it needs no session: any later server finds it again.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, bail};
use coppice_api::{CheckpointRequest, CreateRequest, ForkRequest, Labels, LeaseId, routes};
use coppice_client::{Client, Endpoint, Lease};

use crate::names::Names;

/// The sandbox that a workspace starts with.
pub const MAIN: &str = "main";
/// The checkpoint of it at that time.
const FIRST: &str = "start";
/// How long a sandbox or checkpoint of a workspace with a handle lasts.
const TTL_MS: u64 = 24 * 3600 * 1000;

pub struct Workspace {
    pub handle: Option<String>,
    pub lease: Lease,
    pub sandboxes: Names,
    pub checkpoints: Names,
}

/// How the things of a workspace are marked, and how long they last.
pub struct Terms {
    handle: Option<String>,
    /// For a workspace that has no handle.
    lease: Option<LeaseId>,
    /// For one that has.
    ttl_ms: Option<u64>,
}

impl Workspace {
    fn new(endpoint: &Endpoint, handle: Option<String>) -> Result<Self> {
        let names = if handle.is_some() { Names::lasting } else { Names::numbered };
        let lease = Lease::take(endpoint)?;
        Ok(Self { handle, lease, sandboxes: names("sandbox"), checkpoints: names("checkpoint") })
    }

    /// One around a new sandbox.
    pub fn create(endpoint: &Endpoint, request: &CreateRequest, with_handle: bool) -> Result<Self> {
        let mut this = Self::new(endpoint, with_handle.then(|| random_name("ws")))?;
        let terms = this.terms();
        let Terms { lease, ttl_ms, .. } = terms;
        let request =
            CreateRequest { labels: terms.labels(Some(MAIN)), lease, ttl_ms, ..request.clone() };
        let main = this.lease.client().call(routes::CREATE_SANDBOX.at([]), &request)?.id;
        this.begin_with(main.to_string())
    }

    /// One around a sandbox of the user's.
    pub fn around(endpoint: &Endpoint, id: &str) -> Result<Self> {
        Self::new(endpoint, None)?.begin_with(id.into())
    }

    fn begin_with(mut self, main: String) -> Result<Self> {
        let first = self.terms().checkpoint(self.lease.client(), &main, Some(FIRST), false)?;
        self.sandboxes.add(main, Some(MAIN.into()), "");
        self.checkpoints.add(first, Some(FIRST.into()), "");
        Ok(self)
    }

    /// The one with this handle, which another process may have made.
    pub fn find(endpoint: &Endpoint, handle: &str) -> Result<Self> {
        let mut this = Self::new(endpoint, Some(handle.into()))?;
        let is_ours = |labels: &Labels| {
            let label = |name| labels.get(name).map(String::as_str);
            label("workspace") == Some(handle) && label("coppice") == Some("mcp")
        };
        let sandboxes = this.lease.client().call(routes::LIST_SANDBOXES.at([]), &())?.sandboxes;
        for found in sandboxes.iter().filter(|it| is_ours(&it.labels)) {
            this.sandboxes.add(found.id.to_string(), found.labels.get("name").cloned(), "fork");
        }
        let snapshots = this.lease.client().call(routes::LIST_SNAPSHOTS.at([]), &())?.snapshots;
        for found in snapshots.iter().filter(|it| is_ours(&it.labels)) {
            let name = found.labels.get("name").cloned();
            this.checkpoints.add(found.id.to_string(), name, "checkpoint");
        }
        if !this.sandboxes.has(MAIN) {
            bail!(
                "there is no workspace {handle:?}: it may have expired. `new_workspace` makes one"
            );
        }
        Ok(this)
    }

    pub fn terms(&self) -> Terms {
        let lease = self.handle.is_none().then(|| self.lease.id());
        Terms {
            handle: self.handle.clone(),
            lease,
            ttl_ms: self.handle.is_some().then_some(TTL_MS),
        }
    }

    pub fn delete_sandboxes(&mut self) {
        for (_, id) in &self.sandboxes.all {
            // It may be gone already, or its monitor.
            let _ = self.lease.client().call(routes::DELETE_SANDBOX.at([id]), &());
        }
    }

    pub fn delete_checkpoints(&mut self) {
        for (_, id) in &self.checkpoints.all {
            // As for a sandbox.
            let _ = self.lease.client().call(routes::DELETE_SNAPSHOT.at([id]), &());
        }
    }
}

/// The user's own sandbox would hold the model's checkpoints for as long as it lives.
impl Drop for Workspace {
    fn drop(&mut self) {
        if self.handle.is_none() {
            self.delete_checkpoints();
        }
    }
}

impl Terms {
    /// The labels of something new, which the model may have a name for.
    fn labels(&self, name: Option<&str>) -> Option<Labels> {
        let mut labels = Labels::from([("coppice".into(), "mcp".into())]);
        if let Some(handle) = &self.handle {
            labels.insert("workspace".into(), handle.clone());
            labels.extend(name.map(|name| ("name".into(), name.into())));
        }
        Some(labels)
    }

    pub fn fork_request(&self, count: usize, name: Option<&str>) -> ForkRequest {
        let Self { lease, ttl_ms, .. } = *self;
        ForkRequest {
            count: Some(count),
            labels: self.labels(name),
            lease,
            ttl_ms,
            ..Default::default()
        }
    }

    /// Takes one that outlasts the sandbox, and returns its id. One that is `aside` does not change
    /// where a rollback goes.
    pub fn checkpoint(
        &self,
        client: &mut Client,
        sandbox: &str,
        name: Option<&str>,
        aside: bool,
    ) -> Result<String> {
        let request = CheckpointRequest {
            // With no lease to hold it, it takes a name in the monitor.
            name: self.lease.is_none().then(|| random_name("mcp")),
            labels: self.labels(name),
            ttl_ms: self.ttl_ms,
            lease: self.lease,
            aside: Some(aside),
        };
        Ok(client.call(routes::CHECKPOINT.at([sandbox]), &request)?.id.to_string())
    }
}

/// Each `RandomState` has keys from the kernel's generator.
pub fn random_name(stem: &str) -> String {
    format!("{stem}-{:016x}", RandomState::new().hash_one(stem))
}
