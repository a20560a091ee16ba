//! End-to-end tests of sandboxes' networks. Whatever sends a packet has a namespace of its own.
//!
//! Those of `linux` need hardware KVM.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod api;
mod helper;
mod lab;
mod linux;
mod support;
