//! Creating, forking, measuring and killing sandboxes.

use std::collections::BTreeMap;

use coppice_api::routes::{CREATE_SANDBOX, DELETE_SANDBOX, FORK};
use coppice_api::{
    CreateRequest, ErrorKind, ForkRequest, Labels, Result, SandboxInfo, bad_request,
};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::lifetime::{Timeout, check_runs, on_expiry, run_for};
use super::templates::{self, Template};
use super::{Api, check_keeps_memory, network, parse_query, refuse, volumes};
use crate::guest::{self, ENVD_PORT};
use crate::{body, labels};

/// How long one lasts whose creation is given up halfway.
const UNFINISHED_MS: u64 = 600_000;
/// How much older than now a span of metrics may end, and still get the present sample.
const SAMPLE_SECONDS: i64 = 5;
const MAX_SAMPLE: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Creation {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Timeout,
    metadata: Labels,
    env_vars: BTreeMap<String, String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    auto_pause: bool,
    auto_pause_memory: Option<bool>,
    auto_resume: Switch,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: network::Settings,
    volume_mounts: Option<Vec<volumes::Mount>>,
    iam: Value,
    paused_retention_seconds: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Switch {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Forking {
    count: Option<usize>,
    timeout: Timeout,
}

#[derive(Deserialize)]
struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

impl Creation {
    fn labels(&self, template: &str) -> Result<Labels> {
        if let Some(name) = self.metadata.keys().find(|name| name.starts_with(labels::PREFIX)) {
            return Err(bad_request(format_args!("the metadata's key {name:?} is reserved")));
        }
        let mut all = self.metadata.clone();
        all.insert(labels::TEMPLATE.into(), template.into());
        stamp(&mut all, self.timeout);
        let switches = [
            (labels::AUTO_PAUSE, self.auto_pause),
            (labels::AUTO_RESUME, self.auto_resume.enabled),
            (labels::PUBLIC, self.network.allow_public_traffic),
        ];
        all.extend(switches.into_iter().filter(|it| it.1).map(|it| (it.0.into(), "true".into())));
        all.extend(self.network.mask_request_host.clone().map(|host| (labels::HOST.into(), host)));
        Ok(all)
    }
}

fn stamp(all: &mut Labels, timeout: Timeout) {
    all.insert(labels::STARTED.into(), format!("{:.3}", Timestamp::now()));
    all.insert(labels::END.into(), timeout.end());
}

impl Api {
    pub async fn create(&self, mut creation: Creation) -> Result<Value> {
        refuse("iam", &creation.iam)?;
        refuse("pausedRetentionSeconds", &creation.paused_retention_seconds)?;
        check_keeps_memory(creation.auto_pause_memory)?;
        creation.network.allow_internet_access = creation.allow_internet_access;
        let network = creation.network.network(&self.tenant)?;
        let name = creation.template.as_deref().unwrap_or(templates::BASE);
        let labels = creation.labels(name)?;
        let template =
            Template { name, vcpus: creation.cpu_count, memory_mib: creation.memory_mib };
        let env = creation.env_vars.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
        let source = self.resolve(template).await?;
        let mounts: Vec<_> = creation.volume_mounts.into_iter().flatten().map(Into::into).collect();
        let _claims = self.claim(&mounts).await?;
        let request = CreateRequest {
            volumes: (!mounts.is_empty()).then_some(mounts),
            env: Some(env.collect()),
            network: Some(network),
            labels: Some(labels),
            ttl_ms: Some(UNFINISHED_MS),
            ..source
        };

        let monitor = &self.tenant.monitor;
        let sandbox = monitor.call(CREATE_SANDBOX.at([]), &request).await?;
        if let Err(error) =
            guest::start_envd(monitor, &sandbox.id.to_string(), &creation.env_vars).await
        {
            // The first error has the cause.
            let _ = self.kill(&sandbox).await;
            return Err(error);
        }
        Ok(self.handle(&run_for(&self.tenant, &sandbox, creation.timeout).await?))
    }

    /// All of them or none, so no entry is ever an error.
    pub async fn fork(
        &self,
        parent: &SandboxInfo,
        Forking { count, timeout }: Forking,
    ) -> Result<Value> {
        check_runs(parent)?;
        self.tenant.check_can_fork(parent)?;
        // A fork has private copies, and holds no volume.
        let mut child = SandboxInfo { volumes: Vec::new(), ..parent.clone() };
        stamp(&mut child.labels, timeout);
        let request = ForkRequest {
            count,
            labels: Some(child.labels.clone()),
            ttl_ms: Some(timeout.millis()),
            on_expiry: Some(on_expiry(parent)),
            ..ForkRequest::default()
        };
        let fork = self.tenant.monitor.call(FORK.at([&parent.id.to_string()]), &request).await?;
        let entry = |id| json!({"sandbox": self.handle(&SandboxInfo { id, ..child.clone() })});
        Ok(fork.sandboxes.into_iter().map(entry).collect())
    }

    pub async fn kill(&self, sandbox: &SandboxInfo) -> Result<()> {
        self.tenant.monitor.call(DELETE_SANDBOX.at([&sandbox.id.to_string()]), &()).await
    }

    /// One sample, taken now. No history is kept.
    pub async fn metrics(&self, sandbox: &SandboxInfo, query: &str) -> Result<Value> {
        let Span { start, end } = parse_query(query)?;
        let now = Timestamp::now().as_second();
        let is_wanted = start.unwrap_or(now) <= now && end.unwrap_or(now) >= now - SAMPLE_SECONDS;
        if !is_wanted || labels::is_paused(sandbox) {
            return Ok(json!([]));
        }
        let request = http::Request::get(guest::uri(sandbox.id, ENVD_PORT, "/metrics")?);
        let request = request.body(body::Body::default()).map_err(bad_request)?;
        let response = self.tenant.guests.envd.send(request).await?;
        let sample = Limited::new(response.into_body(), MAX_SAMPLE).collect().await.ok();
        let sample = sample.and_then(|it| serde_json::from_slice::<Value>(&it.to_bytes()).ok());
        let sample = sample.filter(|sample| sample.get("timestamp").is_some());
        Ok(json!([
            sample.ok_or_else(|| ErrorKind::GuestFailed.because("the guest gave no metrics"))?
        ]))
    }
}
