//! Sandboxes that end with their client.

use std::path::PathBuf;

use coppice_api::LeaseId;
use coppice_api::routes::{Empty, LEASE};

use crate::{Client, Error};

/// The monitor deletes a lease's sandboxes once this is dropped, or its process has died.
#[derive(Debug)]
pub struct Lease {
    id: LeaseId,
    client: Client,
}

impl Lease {
    /// Takes a lease, on a connection of its own.
    pub fn take(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        let mut client = Client::connect(socket)?;
        let id = client.call(LEASE.at([]), &Empty {})?.id;
        Ok(Self { id, client })
    }

    /// What to give as `lease` when creating or forking a sandbox.
    pub fn id(&self) -> LeaseId {
        self.id
    }

    /// The connection that holds it, which takes other requests too.
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }
}
