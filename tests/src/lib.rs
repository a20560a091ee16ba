//! The harness of the end-to-end tests, which use the built programs as a user would.
//!
//! Everything here panics when the monitor refuses, except the methods named `try_*`.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "only tests use this crate")]

mod handler;
pub mod internet;
mod network;
mod processes;
mod rng;
mod user;
mod vmm;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

pub use coppice_client::{Client, Error, folders};
pub use handler::Handler;
pub use network::{HOST_ADDRESS, ip, with_taps};
pub use processes::{
    WORKER, children_of, descendants_named, is_alive, kill, name_of_process, signal,
};
pub use rng::Rng;
pub use serde_json::{Value, json};
pub use user::{Ran, User};
pub use vmm::sandbox::{Output, Sandbox, Snapshot};
pub use vmm::{Builder, Usage, Vmm};

/// A program of this workspace as `tools/setup` builds it, such as `coppice-vmm`.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    let path = checkout().join("target/release").join(name);
    assert!(path.is_file(), "{} is not built: run tools/setup", path.display());
    path
}

/// The checkout in which the tests were built.
pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

/// How often to repeat something: `full` times, or `emulated` in the lab, unless this is a long run.
///
/// `tools/test` lists the tests that were shortened, from the file that it names.
pub fn rounds<T>(full: T, emulated: T) -> T {
    let Some(list) = env::var_os("COPPICE_TEST_SHORTENED") else {
        return full;
    };
    let mut list = File::options().create(true).append(true).open(list).unwrap();
    let line = format!("{}\n", thread::current().name().unwrap_or("a helper thread"));
    list.write_all(line.as_bytes()).unwrap();
    emulated
}

/// A time limit, stretched by `COPPICE_TIME_SCALE` for a slow host.
pub fn scaled(seconds: f64) -> Duration {
    let scale = env::var("COPPICE_TIME_SCALE").ok().filter(|text| !text.is_empty());
    let scale: f64 = scale.map_or(1.0, |text| text.parse().expect("COPPICE_TIME_SCALE"));
    Duration::from_secs_f64(seconds * scale)
}

/// [`scaled`], for a `timeout_ms` or a `ttl_ms`.
pub fn scaled_ms(milliseconds: u64) -> u64 {
    scaled(milliseconds as f64 / 1e3).as_millis() as u64
}

/// Polls until `done`, and panics after 30 scaled seconds.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    eventually(|| done().then_some(()).ok_or_else(|| what.to_owned()));
}

/// Polls until `check` succeeds, and panics with its last complaint after 30 scaled seconds.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) => {
                assert!(start.elapsed() < scaled(30.0), "gave up waiting: {complaint}")
            }
        }
        thread::sleep(scaled(0.01));
    }
}

/// Asserts that the monitor refused with `code`, and that its message has `cause` in any case.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, code: &str, cause: &str) {
    let error = result.expect_err("the request should have been refused");
    assert_eq!(error.code(), Some(code), "{error}");
    let named = error.to_string().to_lowercase().contains(&cause.to_lowercase());
    assert!(named, "the error does not name {cause:?}: {error}");
}

/// A string in a reply.
#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).to_owned()
}

/// A count in a reply.
#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}
