//! Many hosts as one. Kubernetes has the membership, and an OCI registry the snapshots.
//!
//! ```text
//!   gateway ─► router ══TLS══► node ─► a monitor for each tenant
//!                 │              │ └─► depot ─► registry
//!                 └── cluster ───┘
//!                        └─► API server, which is only watched
//! ```
//!
//! The router looks like one monitor to the gateway, so all of that one's APIs work unchanged. It keeps
//! nothing that it cannot ask the nodes for. `docs/fleet.md` has the rules that they follow.

mod admin;
mod cluster;
mod command;
pub mod depot;
mod members;
mod messages;
mod node;
mod peer;
pub mod placement;
mod router;
mod server;
mod tls;

pub use command::main;

/// One that takes memory only as it fills.
fn sparse_cache<V>(capacity: std::num::NonZeroUsize) -> lru::LruCache<String, V> {
    let mut cache = lru::LruCache::unbounded();
    cache.resize(capacity);
    cache
}
