//! The gateway, in front of the probe. `tests/sdks` has real Linux, and other people's clients.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod access;
mod lifetime;
mod load;
mod support;
mod templates;
mod tenants;
