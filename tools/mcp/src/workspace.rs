//! A first sandbox with its forks and checkpoints, under the names that a model knows them by.
//!
//! Those names mean nothing elsewhere, so the model can reach nothing else that the monitor has: not
//! the user's sandbox with an open network, nor a snapshot with their secrets.
//!
//! The default workspace ends with this process. One that has a handle is wholly in the monitor, in
//! labels, so that it needs no session: any later server finds it again.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_client::{Client, Lease, segment};
use serde_json::{Value, json};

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
    lease: String,
}

impl Workspace {
    fn new(socket: &Path, handle: Option<String>) -> Result<Self> {
        let names = if handle.is_some() { Names::lasting } else { Names::numbered };
        let lease = Lease::take(socket)?;
        Ok(Self { handle, lease, sandboxes: names("sandbox"), checkpoints: names("checkpoint") })
    }

    /// One around a new sandbox, of this body of `POST /v1/sandboxes`.
    pub fn create(socket: &Path, body: &Value, with_handle: bool) -> Result<Self> {
        let mut this = Self::new(socket, with_handle.then(|| random_name("ws")))?;
        let mut body = body.clone();
        this.terms().add_to(&mut body, Some(MAIN));
        let main = id_in(&this.lease.client().post("/v1/sandboxes", &body)?["id"])?;
        this.begin_with(main)
    }

    /// One around a sandbox of the user's.
    pub fn around(socket: &Path, id: &str) -> Result<Self> {
        Self::new(socket, None)?.begin_with(id.into())
    }

    fn begin_with(mut self, main: String) -> Result<Self> {
        let first =
            self.terms().checkpoint(self.lease.client(), &route(&main), Some(FIRST), false)?;
        self.sandboxes.add(main, Some(MAIN.into()), "");
        self.checkpoints.add(first, Some(FIRST.into()), "");
        Ok(self)
    }

    /// The one with this handle, which another process may have made.
    pub fn find(socket: &Path, handle: &str) -> Result<Self> {
        let mut this = Self::new(socket, Some(handle.into()))?;
        let kinds = [
            ("sandboxes", &mut this.sandboxes, "fork"),
            ("snapshots", &mut this.checkpoints, "checkpoint"),
        ];
        for (kind, names, stem) in kinds {
            let all = this.lease.client().get(&format!("/v1/{kind}"))?;
            let all = all[kind].as_array().into_iter().flatten();
            for found in all.filter(|it| {
                it["labels"]["workspace"] == handle && it["labels"]["coppice"] == "mcp"
            }) {
                names.add(
                    id_in(&found["id"])?,
                    found["labels"]["name"].as_str().map(Into::into),
                    stem,
                );
            }
        }
        if !this.sandboxes.has(MAIN) {
            bail!(
                "there is no workspace {handle:?}: it may have expired. `new_workspace` makes one"
            );
        }
        Ok(this)
    }

    pub fn terms(&self) -> Terms {
        Terms { handle: self.handle.clone(), lease: self.lease.id().into() }
    }

    pub fn delete_sandboxes(&mut self) {
        for (_, id) in &self.sandboxes.all {
            // It may be gone already, or its monitor.
            let _ = self.lease.client().delete(&route(id));
        }
    }

    pub fn delete_checkpoints(&mut self) {
        for (_, id) in &self.checkpoints.all {
            // As for a sandbox.
            let _ = self.lease.client().delete(&format!("/v1/snapshots/{}", segment(id)));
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
    /// Completes the body of a request that makes something, which the model may have a name for.
    pub fn add_to(&self, body: &mut Value, name: Option<&str>) {
        body["labels"] = json!({"coppice": "mcp"});
        let Some(handle) = &self.handle else { return body["lease"] = json!(self.lease) };
        body["ttl_ms"] = json!(TTL_MS);
        body["labels"]["workspace"] = json!(handle);
        if let Some(name) = name {
            body["labels"]["name"] = json!(name);
        }
    }

    /// Takes one that outlasts the sandbox at `route`, and returns its id. One that is `aside` does
    /// not change where a rollback goes.
    pub fn checkpoint(
        &self,
        client: &mut Client,
        route: &str,
        name: Option<&str>,
        aside: bool,
    ) -> Result<String> {
        let mut body = json!({"aside": aside});
        self.add_to(&mut body, name);
        if self.handle.is_some() {
            // With no lease to hold it, it takes a name in the monitor.
            body["name"] = json!(random_name("mcp"));
        }
        id_in(&client.post(&format!("{route}/checkpoint"), &body)?["id"])
    }
}

/// Each `RandomState` has keys from the kernel's generator.
fn random_name(stem: &str) -> String {
    format!("{stem}-{:016x}", RandomState::new().hash_one(stem))
}

pub fn route(sandbox: &str) -> String {
    format!("/v1/sandboxes/{}", segment(sandbox))
}

pub fn id_in(field: &Value) -> Result<String> {
    field.as_str().map(Into::into).context("the monitor's reply has no id")
}
