//! Fuzz targets. Each takes any bytes, and must neither panic, hang nor take unbounded memory.
//!
//! `tests/fuzz/run` drives them with libFuzzer, and this crate's test with seeded mutations.

// It compiles other crates' private modules, whose own tests run there.
#![cfg(not(test))]
#![allow(clippy::unwrap_used, reason = "a panic is how a target reports")]

mod devices;
mod frames;
mod layers;
mod policy;
mod requests;
mod store;

// What the modules that are borrowed from other crates expect to find here.
use coppice_devices::Ram;
mod output {
    pub fn escape(bytes: &[u8]) -> String {
        bytes.escape_ascii().to_string()
    }

    pub fn with_progress<T>(_: &str, work: impl FnOnce() -> T) -> T {
        work()
    }
}

/// One parser, or a few that read the same input.
pub struct Target {
    /// What `tests/fuzz/run` calls it.
    pub name: &'static str,
    /// Well-formed inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
}

/// All of them.
pub const TARGETS: [Target; 6] = [
    Target { name: "requests", seeds: requests::seeds, run: requests::run },
    Target { name: "store", seeds: store::seeds, run: store::run },
    Target { name: "devices", seeds: devices::seeds, run: devices::run },
    Target { name: "frames", seeds: frames::seeds, run: frames::run },
    Target { name: "layers", seeds: layers::seeds, run: layers::run },
    Target { name: "policy", seeds: policy::seeds, run: policy::run },
];

/// An input whose first byte says which parser it is for.
fn tagged(tag: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&[tag], bytes.as_ref()].concat()
}

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

/// A file with these bytes, in a folder of its own.
fn file_of(bytes: &[u8]) -> (tempfile::TempDir, std::path::PathBuf) {
    let folder = scratch();
    let path = folder.path().join("input");
    std::fs::write(&path, bytes).unwrap();
    (folder, path)
}
