//! A client of registries that follow the OCI distribution specification, and the form that disk
//! images take there. It logs in and finds proxies as Docker does. Every call blocks.

mod challenge;
mod console;
mod credentials;
mod http;
mod proxy;
mod reference;
mod repository;
mod retry;
pub mod sparse;
mod staged;
mod upload;

pub use console::Console;
pub use reference::Reference;
pub use repository::{Access, MANIFEST_TYPE, Repository};
pub use staged::Staged;

const OCTETS: &str = "application/octet-stream";

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
