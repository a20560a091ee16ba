//! Container images as Coppice's own. It runs on the host, since it reads disks with e2fsprogs, and
//! `coppice` starts a lab for the tests that need Linux.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod buildah;
mod disk;
mod dockerfiles;
mod formats;
#[path = "../store/front.rs"]
#[allow(dead_code, reason = "the store's tests use the rest")]
mod front;
mod layers;
mod library;
mod linux;
mod pulls;
#[path = "../store/registry.rs"]
#[allow(dead_code, reason = "the store's tests use the rest")]
mod registry;
mod support;
