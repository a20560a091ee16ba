//! End-to-end tests on a real Linux guest. They need KVM that can run one: see docs/lab.md.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "all of this is tests")]

mod adopt;
mod atomic;
mod boot;
mod calls;
mod code;
mod cost;
mod cpu;
mod devices;
mod diffs;
mod entropy;
mod files;
mod forks;
mod habits;
mod init;
mod lazy;
mod limits;
mod metadata;
mod ports;
mod processes;
mod servers;
mod services;
mod settings;
mod soak;
mod stock;
mod storage;
mod streams;
mod support;
mod tools;
mod volumes;
