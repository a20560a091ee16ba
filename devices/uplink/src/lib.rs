//! What the monitor and `coppice-net` agree on: a sandbox's policy, its packets, and the messages
//! on the link between the two. Nothing here opens an IP socket.

#![forbid(unsafe_code)]

pub mod dns;
pub mod link;
mod names;
mod packet;
mod policy;
mod proxy;
mod ranges;
mod secret;

pub use coppice_protocol::network::{GATEWAY, GUEST, GUEST_V6, MAC};
pub use names::Names;
pub use packet::{Body, Flow, Packet};
pub use policy::{Destination, HOST_NAME, Policy, PolicyError};
pub use proxy::{Proxy, ProxyError};
pub use ranges::plain;
pub use secret::{Authority, Secret};

/// The longest packet that either side's TCP sends.
pub const MTU: u16 = 65_520;
/// The most TCP connections that a sandbox has open.
pub const MAX_CONNECTIONS: usize = 512;

/// The variable that names a file of trusted certificates, in place of the system's.
pub const CERTIFICATES: &str = "SSL_CERT_FILE";

/// The file that [`CERTIFICATES`] names. It is all of this process's environment that `coppice-net` gets.
pub fn certificates() -> Option<std::path::PathBuf> {
    std::path::absolute(std::env::var_os(CERTIFICATES)?).ok()
}

#[cfg(test)]
fn seeded() -> proptest::prelude::ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::prelude::ProptestConfig { rng_seed, failure_persistence: None, ..Default::default() }
}
