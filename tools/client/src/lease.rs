//! Sandboxes that end with their client.

use std::io;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{Client, Error};

/// The monitor deletes a lease's sandboxes once this is dropped, or its process has died.
#[derive(Debug)]
pub struct Lease {
    id: String,
    client: Client,
}

impl Lease {
    /// Takes a lease, on a connection of its own.
    pub fn take(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        let mut client = Client::connect(socket)?;
        match client.post("/v1/leases", &json!({}))?.get_mut("id").map(Value::take) {
            Some(Value::String(id)) => Ok(Self { id, client }),
            _ => Err(client.broken(io::Error::other("the lease has no id"))),
        }
    }

    /// What to give as `lease` when creating or forking a sandbox.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The connection that holds it, which takes other requests too.
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }
}
