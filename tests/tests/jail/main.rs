//! End-to-end tests of `tools/jailer`. They need root.
//!
//! Those of `cgroups` use whichever version the host has, and those of `linux` need hardware KVM.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod cgroups;
mod linux;
mod network_in_linux;
mod sharing;
mod start;
mod support;
mod tools_in_linux;
mod walls;
