//! End-to-end tests with the probe, whose commands are listed in `guest/probe/src/main.rs`.
//!
//! They run on any `/dev/kvm`. The soaks are ignored by default: `tools/test --long` adds them.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod bad_input;
mod budgets;
mod calls;
mod confinement;
mod connections;
mod cpu;
mod debugger;
mod devices;
mod drives;
mod firecracker;
mod flags;
mod fork;
mod golden;
mod http;
mod images;
mod isolation;
mod leases;
mod lifetimes;
mod limits;
mod metadata;
mod model;
mod names;
mod other_hosts;
mod reporting;
mod rollback;
mod scale;
mod snapshot_files;
mod support;
mod suspend;
mod taken_over;
mod turns;
mod undo;
mod virtio;
mod workers;
