//! What a template's name means: a snapshot, a build, an image, or one of the two that E2B's clients expect.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_api::reference::{in_full, name_after};
use coppice_api::routes::{CHECKPOINT, CREATE_SANDBOX, DELETE_SANDBOX, GET_SNAPSHOT, LIST_IMAGES};
use coppice_api::{
    CheckpointRequest, CreateRequest, Error, ErrorKind, ImageInfo, Result, SandboxInfo, SnapshotId,
    bad_request, host,
};
use serde_json::{Value, json};

use super::Api;
use super::built::split_tag;
use crate::body::Body;
use crate::guest::{self, ENVD_PORT};
use crate::tenant::Tenant;

pub const BASE: &str = "base";
const INTERPRETER: &str = "code-interpreter-v1";
/// The image that E2B's clients build on unless they are told another.
const BASE_IMAGE: &str = "e2bdev/base";
/// Data frames need more than the default image has.
const INTERPRETER_MIB: u64 = 2048;
const PREPARATION_MS: u64 = 3_600_000;

pub struct Template<'a> {
    pub name: &'a str,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u64>,
}

impl Api {
    /// The part of a request that says where the sandbox comes from.
    pub async fn resolve(&self, template: Template<'_>) -> Result<CreateRequest> {
        let Template { name, vcpus, memory_mib } = template;
        let shape = CreateRequest { vcpus, memory_mib, ..CreateRequest::default() };
        let from = |snapshot: SnapshotId| Some(snapshot.to_string());
        if let Ok(id) = name.parse() {
            return Ok(CreateRequest { snapshot: from(id), ..shape });
        }
        let images = self.tenant.monitor.call(LIST_IMAGES.at([]), &()).await?.images;
        match name {
            _ if images.iter().any(|image| image.name == name) => {
                Ok(CreateRequest { image: Some(name.into()), ..shape })
            }
            BASE => Ok(shape),
            INTERPRETER => {
                let shape =
                    CreateRequest { memory_mib: memory_mib.or(Some(INTERPRETER_MIB)), ..shape };
                // It goes on if this caller gives up, so the next one finds it done.
                let prepared = tokio::spawn(prepare_interpreter(self.tenant.clone(), shape)).await;
                let snapshot = from(prepared.map_err(host("prepare the template"))??);
                Ok(CreateRequest { snapshot, ..CreateRequest::default() })
            }
            _ => {
                let found = self.named_snapshot(name).await?;
                let id = found.ok_or_else(|| Error::missing("template", name))?;
                Ok(CreateRequest { snapshot: from(id), ..shape })
            }
        }
    }

    /// The same for a build's `fromImage`. Nothing is pulled, since that would be the host's own request,
    /// with its credentials, and would give every tenant the result.
    pub async fn resolve_image(&self, template: Template<'_>) -> Result<CreateRequest> {
        let Template { name: wanted, vcpus, memory_mib } = template;
        let source = in_full(wanted);
        let own_name = wanted.strip_suffix(":latest").unwrap_or(wanted);
        let is_meant = |image: &ImageInfo| {
            image.name == own_name
                || image.name == name_after(&source) && image.source.as_ref() == Some(&source)
        };
        let images = self.tenant.monitor.call(LIST_IMAGES.at([]), &()).await?.images;
        match images.into_iter().find(is_meant) {
            Some(ImageInfo { name, .. }) => {
                Ok(CreateRequest { image: Some(name), vcpus, memory_mib, ..Default::default() })
            }
            None if source == in_full(BASE_IMAGE) => {
                self.resolve(Template { name: BASE, ..template }).await
            }
            None => Err(ErrorKind::NotFound.because(format_args!(
                "there is no image {wanted:?}, and pulling one through a gateway is not supported: \
                 its operator can run `coppice image pull`"
            ))),
        }
    }

    /// Whether the name would mean something else than a template that was built under it.
    pub async fn is_reserved(&self, name: &str) -> Result<bool> {
        Ok(name.parse::<SnapshotId>().is_ok() || name == "tags" || self.is_shared(name).await?)
    }

    pub async fn find_alias(&self, reference: &str) -> Result<Value> {
        let (name, tag) = split_tag(reference);
        let is_shared = self.is_shared(reference).await?;
        let exists = is_shared
            || self.named_snapshot(reference).await?.is_some()
            || tag.is_none() && !self.builds_of(name).await?.is_empty();
        let found = exists.then(|| json!({"templateID": name, "public": is_shared}));
        found.ok_or_else(|| Error::missing("template", reference))
    }

    async fn is_shared(&self, name: &str) -> Result<bool> {
        let images = self.tenant.monitor.call(LIST_IMAGES.at([]), &()).await?.images;
        Ok([BASE, INTERPRETER].contains(&name) || images.iter().any(|image| image.name == name))
    }
}

/// A snapshot of the default image with Python running, and pandas and matplotlib loaded. There is
/// one for each golden snapshot, and so it follows the image.
async fn prepare_interpreter(tenant: Arc<Tenant>, shape: CreateRequest) -> Result<SnapshotId> {
    let request = CreateRequest {
        suspended: Some(true),
        ephemeral: Some(true),
        ttl_ms: Some(PREPARATION_MS),
        ..shape
    };
    let scratch = tenant.monitor.call(CREATE_SANDBOX.at([]), &request).await?;
    let prepared = find_or_warm(&tenant, &scratch).await;
    tenant.monitor.call(DELETE_SANDBOX.at([&scratch.id.to_string()]), &()).await?;
    prepared
}

async fn find_or_warm(tenant: &Tenant, scratch: &SandboxInfo) -> Result<SnapshotId> {
    let monitor = &tenant.monitor;
    let golden = scratch.snapshot.ok_or_else(|| Error::missing("golden snapshot", "default"))?;
    let name = format!("{INTERPRETER}.{golden}");
    let _turn = tenant.preparing.lock().await;
    match monitor.call(GET_SNAPSHOT.at([&name]), &()).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found.map(|snapshot| snapshot.id),
    }
    let id = scratch.id.to_string();
    guest::start_envd(monitor, &id, &BTreeMap::new()).await?;
    let warm = http::Request::post(guest::uri(scratch.id, ENVD_PORT, "/warm")?);
    let warmed = tenant.guests.envd.send(warm.body(Body::default()).map_err(bad_request)?).await?;
    if !warmed.status().is_success() {
        return Err(ErrorKind::GuestFailed.because("Python does not start in the default image"));
    }
    let request = CheckpointRequest { name: Some(name), ..CheckpointRequest::default() };
    Ok(monitor.call(CHECKPOINT.at([&id]), &request).await?.id)
}
