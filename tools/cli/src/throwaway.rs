//! Sandboxes that do not outlive the command, however it ends.

use anyhow::{Context, Result};
use coppice_api::{CreateRequest, SandboxId, SandboxInfo, routes};
use coppice_client::{Client, Lease};

use crate::sandbox;

/// A set of sandboxes under one lease.
pub struct Throwaways {
    lease: Lease,
    /// The command that they are for, which their label says.
    purpose: &'static str,
    ids: Vec<SandboxId>,
}

impl Throwaways {
    pub fn new(client: &Client, purpose: &'static str) -> Result<Self> {
        let lease = Lease::take(client.endpoint()).context("cannot take a lease")?;
        Ok(Self { lease, purpose, ids: Vec::new() })
    }

    pub fn create(&mut self, mut request: CreateRequest) -> Result<SandboxInfo> {
        request.lease = Some(self.lease.id());
        request.ephemeral = Some(request.volumes.iter().flatten().all(|volume| volume.read_only));
        request.labels = Some([("coppice".into(), self.purpose.into())].into());
        let sandbox = sandbox::create(self.lease.client(), &request)?;
        self.ids.push(sandbox.id);
        Ok(sandbox)
    }

    /// Removes them now, which saves their volumes.
    pub fn remove(&mut self) -> Result<()> {
        while let Some(id) = self.ids.pop() {
            self.lease.client().call(routes::DELETE_SANDBOX.at([&id.to_string()]), &())?;
        }
        Ok(())
    }
}

impl Drop for Throwaways {
    /// The lease's end would remove them too, but perhaps only after the user's next command.
    fn drop(&mut self) {
        while self.remove().is_err() {}
    }
}
