//! `up`, and the monitor for any command that makes a sandbox.

use anyhow::Result;
use coppice_api::CreateRequest;
use coppice_client::Client;

use crate::flags::{Identity, Settings, Source};
use crate::output::Output;
use crate::{image, monitor, sandbox};

pub fn run(
    out: Output,
    source: &Source,
    settings: &Settings,
    identity: &Identity,
    ephemeral: bool,
) -> Result<()> {
    let request = CreateRequest {
        name: identity.name.clone(),
        labels: identity.labels(),
        ttl_ms: identity.ttl,
        ephemeral: ephemeral.then_some(true),
        ..settings.request(source)?
    };
    let sandbox = sandbox::create(&mut monitor_for(source)?, &request)?;
    out.result(&sandbox, [sandbox.id])
}

/// A snapshot lives in a monitor or its store, so only an image is worth starting one for.
pub fn monitor_for(source: &Source) -> Result<Client> {
    match source.image() {
        // One that the user named has a folder of images of its own, and says what it lacks.
        Some(image) if monitor::named()?.is_none() => {
            monitor::connect_or_start(Some(&image::find_or_pull(image)?))
        }
        _ => monitor::connect(),
    }
}
