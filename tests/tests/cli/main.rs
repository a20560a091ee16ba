//! The `coppice` command, used as from a shell.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "helpers are test code too")]

mod commands;
mod linux;
mod monitor;
