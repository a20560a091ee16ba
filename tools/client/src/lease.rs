//! Sandboxes that end with their client.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use coppice_api::routes::LEASE;
use coppice_api::{LeaseId, LeaseInfo, LeaseRequest};

use crate::stream::{Event, Input, Stream};
use crate::{Client, Endpoint, Error};

const RENEW_EVERY: Duration = Duration::from_secs(1);

/// The monitor deletes a lease's sandboxes once this is dropped, or its process has died. If the
/// monitor ends first, the next one keeps them until the lease is [renewed](Self::renew), for a while.
///
/// Through a gateway, whose connections can break at any time, a thread renews it.
#[derive(Debug)]
pub struct Lease {
    id: LeaseId,
    client: Client,
    remote: Option<Arc<Hold>>,
}

/// The stream that holds a lease at a gateway. Dropping it hangs that up.
#[derive(Debug)]
struct Hold(Mutex<Input>);

impl Lease {
    /// Takes a lease, on a connection of its own.
    pub fn take(endpoint: impl Into<Endpoint>) -> Result<Self, Error> {
        let mut client = Client::connect(endpoint)?;
        let endpoint = client.endpoint().clone();
        if endpoint.socket().is_some() {
            let id = client.call(LEASE.at([]), &LeaseRequest::default())?.id;
            return Ok(Self { id, client, remote: None });
        }
        let (id, stream) = hold(&endpoint, None)?;
        let remote = Arc::new(Hold(stream.input().into()));
        let wanted = Arc::downgrade(&remote);
        thread::Builder::new()
            .spawn(move || keep(&endpoint, id, stream, &wanted))
            .map_err(|cause| Error::Connect { endpoint: client.endpoint().clone(), cause })?;
        Ok(Self { id, client, remote: Some(remote) })
    }

    /// Whether its monitor, or its gateway, is still there.
    pub fn is_held(&self) -> bool {
        !self.client.is_closed()
    }

    /// If its monitor has ended, takes it up with the next. One that is still shutting down refuses.
    pub fn renew(&mut self) -> Result<(), Error> {
        if !self.is_held() {
            let mut client = Client::connect(self.client.endpoint())?;
            if self.remote.is_none() {
                client.call(LEASE.at([]), &LeaseRequest { id: Some(self.id), linger_ms: None })?;
            }
            self.client = client;
        }
        Ok(())
    }

    /// What to give as `lease` when creating or forking a sandbox.
    pub fn id(&self) -> LeaseId {
        self.id
    }

    /// A connection for other requests.
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl Hold {
    fn input(&self) -> MutexGuard<'_, Input> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // It may be closed already.
        let _ = self.input().abort();
    }
}

fn hold(endpoint: &Endpoint, id: Option<LeaseId>) -> Result<(LeaseId, Stream), Error> {
    let mut stream =
        Client::connect(endpoint)?.open(LEASE.at([]), &LeaseRequest { id, linger_ms: None })?;
    let json = if let Event::Stdout(json) = stream.receive()? { json } else { Vec::new() };
    match serde_json::from_slice(&json) {
        Ok(LeaseInfo { id }) => Ok((id, stream)),
        Err(error) => Err(Error::Transport { endpoint: endpoint.clone(), cause: error.into() }),
    }
}

fn keep(endpoint: &Endpoint, id: LeaseId, mut stream: Stream, wanted: &Weak<Hold>) {
    loop {
        // It returns when the stream has ended.
        let _ = stream.receive();
        thread::sleep(RENEW_EVERY);
        let Some(current) = wanted.upgrade() else { return };
        if let Ok((_, renewed)) = hold(endpoint, Some(id)) {
            *current.input() = renewed.input();
            stream = renewed;
        }
    }
}
