//! The store, lazy paging, and snapshots that move between hosts.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod archives;
mod bases;
mod chaos;
mod crashes;
mod damage;
mod diffs;
mod faults;
mod folder;
mod front;
mod lazy;
mod linux;
mod model;
mod mounts;
mod registries;
mod registry;
mod released;
mod restarts;
mod space;
mod stalls;
mod support;
mod uffd;
mod volumes;
mod whole;
mod write_behind;
