//! What gateways and nodes say to each other, beside the monitors' own routes.
//!
//! Two releases meet during an upgrade, so a field that is added needs a default.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::time::Duration;

use coppice_api::{Fault, LeaseId, SnapshotId, Subject};
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::depot::Parcel;
use crate::members::StoreId;
use crate::placement::Offer;

/// Where gateways and nodes listen for each other, with TLS.
pub const PEER_PORT: u16 = 7781;
/// Where a node has its probes, metrics and status, which need no key.
pub const STATUS_PORT: u16 = 7782;

/// In a request: whose it is, and the store that it is meant for.
pub const TENANT: &str = "coppice-tenant";
pub const STORE: &str = "coppice-store";
/// In a reply: the store that the sandbox has gone to.
pub const MOVED_TO: &str = "coppice-moved-to";
/// In a reply: how many milliseconds ago anything of the tenant's last left the node.
pub const LAST_DEPARTURE: &str = "coppice-last-departure";
/// In a reply: when the latest store that the node knows of came.
pub const LATEST_ENTRY: &str = "coppice-latest-entry";

/// Nothing was done, since the node has no such sandbox, or nothing of that tenant's.
pub const NOT_HERE: StatusCode = StatusCode::MISDIRECTED_REQUEST;
/// Nothing was done, since this is another store, or the node takes nothing new.
pub const CLOSED: StatusCode = StatusCode::GONE;

/// How long a lease lasts when it is known to be held, or its holder cannot be asked.
pub const LEASE_TERM: Duration = Duration::from_secs(600);

/// A `POST` of JSON.
pub struct Message<Request, Reply> {
    pub path: &'static str,
    bodies: PhantomData<fn(Request) -> Reply>,
}

const fn message<Request, Reply>(path: &'static str) -> Message<Request, Reply> {
    Message { path, bodies: PhantomData }
}

pub const PING: Message<(), ()> = message("/fleet/ping");
/// With the snapshot that the sandbox would start from.
pub const OFFER: Message<Option<SnapshotId>, Offer> = message("/fleet/offer");
/// The name is this caller's for as long as it keeps the reply open.
pub const CLAIM: Message<String, ()> = message("/fleet/claim");
/// A sandbox is moved, and a snapshot is copied.
pub const SEND: Message<Dispatch, ()> = message("/fleet/send");
pub const RECEIVE: Message<Arrival, Receipt> = message("/fleet/receive");
/// Which of these the node has, once those that are arriving have arrived.
pub const WHICH: Message<Census, Vec<Subject>> = message("/fleet/which");

/// To a gateway: have nothing more to do with this store.
pub const FENCE: Message<StoreId, ()> = message("/fleet/fence");
/// To a gateway: how many more milliseconds each of these that it knows is to last.
pub const LEASES: Message<Vec<LeaseId>, BTreeMap<LeaseId, u64>> = message("/fleet/leases");

#[derive(Serialize, Deserialize)]
pub struct Dispatch {
    pub subject: Subject,
    pub to: StoreId,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Arrival {
    /// The same in every try of one move.
    pub nonce: u64,
    /// The store that sends it.
    pub from: StoreId,
    /// The repository that has its blobs.
    pub shelf: String,
    pub parcel: Parcel,
    /// Snapshots in it that have been deleted since.
    pub except: Vec<SnapshotId>,
    /// Its sandbox is to report `state_lost`.
    pub stale: bool,
    /// Its sandbox is to run.
    pub wake: bool,
    /// A request waits for it on this node, which so takes it even while it drains.
    pub is_needed: bool,
}

/// A node's last word on an [`Arrival`]. With none, it may have it or not.
#[derive(Clone, Serialize, Deserialize)]
pub enum Receipt {
    Taken,
    Refused(Fault),
}

#[derive(Serialize, Deserialize)]
pub struct Census {
    pub subjects: Vec<Subject>,
    /// Take nothing from this store from now on.
    pub lost: Option<StoreId>,
}

/// What `/status` gives.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub store: Option<StoreId>,
    pub sandboxes: usize,
    pub running: usize,
    pub capacity: usize,
    pub snapshots: usize,
    /// Suspended sandboxes and lasting snapshots that the registry does not have yet.
    pub uncopied: usize,
    pub is_draining: bool,
    pub is_drained: bool,
    /// Why its last move failed, unless another has worked since.
    pub trouble: Option<String>,
}
