//! The Wasm runner, as the monitor calls it, but on the host. `tests/linux` has it in a guest.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "all of this is tests")]

mod calls;
mod grants;
mod shipped;
mod state;
mod support;
