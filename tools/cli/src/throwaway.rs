//! Sandboxes that do not outlive the command, however it ends.

use anyhow::{Context, Result};
use coppice_client::{Client, Lease};
use serde_json::{Value, json};

use crate::sandbox;

/// A set of sandboxes under one lease.
pub struct Throwaways {
    lease: Lease,
    ids: Vec<String>,
}

impl Throwaways {
    pub fn new(client: &Client) -> Result<Self> {
        let lease = Lease::take(client.socket()).context("cannot take a lease")?;
        Ok(Self { lease, ids: Vec::new() })
    }

    /// Creates a sandbox, and returns its id.
    pub fn create(&mut self, mut body: Value) -> Result<String> {
        body["lease"] = json!(self.lease.id());
        let id = sandbox::field(&sandbox::create(self.lease.client(), &body)?, "id")?.to_owned();
        self.ids.push(id.clone());
        Ok(id)
    }
}

impl Drop for Throwaways {
    /// The lease's end would remove them too, but perhaps only after the user's next command.
    fn drop(&mut self) {
        for id in &self.ids {
            let _ = self.lease.client().delete(&sandbox::route(id));
        }
    }
}
