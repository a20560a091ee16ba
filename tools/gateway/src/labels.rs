//! What the gateway keeps in a sandbox's or a snapshot's labels.

use coppice_api::SandboxInfo;

/// Labels that start with this are not E2B's metadata.
pub const PREFIX: &str = "coppice.";
/// If it is `true`, its ports need no token.
pub const PUBLIC: &str = "coppice.public";
/// The `Host` that its servers see, with `${PORT}` for the port.
pub const HOST: &str = "coppice.host";

/// Only what E2B's clients made has this, and those below.
pub const TEMPLATE: &str = "coppice.template";
/// When it was made, and when its timeout ends or ended.
pub const STARTED: &str = "coppice.started";
pub const END: &str = "coppice.end";
pub const AUTO_PAUSE: &str = "coppice.auto-pause";
pub const AUTO_RESUME: &str = "coppice.auto-resume";
/// The name that its user gave a snapshot.
pub const NAME: &str = "coppice.name";
/// The id of the build that made a snapshot, which is then a template, and its tags, with spaces between.
pub const BUILD: &str = "coppice.build";
pub const TAGS: &str = "coppice.tags";

pub fn is_set(sandbox: &SandboxInfo, label: &str) -> bool {
    sandbox.labels.get(label).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// One of E2B's runs while it has time to live.
pub fn is_paused(sandbox: &SandboxInfo) -> bool {
    sandbox.labels.contains_key(TEMPLATE) && sandbox.expires_in_ms.unwrap_or(0) == 0
}
