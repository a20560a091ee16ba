//! How a caller stops waiting.

use std::time::Duration;

/// How often anything that waits looks whether its caller has given up.
pub const TICK: Duration = Duration::from_millis(50);

/// Says whether the caller has stopped waiting.
pub type GiveUp<'a> = &'a dyn Fn() -> bool;
pub const PATIENT: GiveUp<'static> = &|| false;
