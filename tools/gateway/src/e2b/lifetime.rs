//! Timeouts, pausing and resuming. The monitor keeps the time, so they hold with no gateway.

use std::time::Duration;

use coppice_api::routes::{Empty, SUSPEND, UPDATE_SANDBOX};
use coppice_api::{Error, ErrorKind, OnExpiry, Result, SandboxInfo, UpdateRequest};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, check_keeps_memory, refuse};
use crate::labels;
use crate::tenant::Tenant;

const USUAL_TIMEOUT: u32 = 300;

#[derive(Clone, Copy, Default, Deserialize)]
pub struct Timeout(Option<u32>);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Request {
    timeout: Timeout,
    memory: Option<bool>,
    #[serde(rename = "cpuCount")]
    vcpus: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
}

impl Timeout {
    pub fn millis(self) -> u64 {
        u64::from(self.0.unwrap_or(USUAL_TIMEOUT)) * 1000
    }

    /// When it ends, if it starts now.
    pub fn end(self) -> String {
        format!("{:.3}", Timestamp::now() + Duration::from_millis(self.millis()))
    }
}

pub fn on_expiry(sandbox: &SandboxInfo) -> OnExpiry {
    if labels::is_set(sandbox, labels::AUTO_PAUSE) { OnExpiry::Suspend } else { OnExpiry::Delete }
}

/// Lets a sandbox run for this long from now.
pub async fn run_for(
    tenant: &Tenant,
    sandbox: &SandboxInfo,
    timeout: Timeout,
) -> Result<SandboxInfo> {
    let request = UpdateRequest {
        labels: Some([(labels::END.into(), Some(timeout.end()))].into()),
        ttl_ms: Some(timeout.millis()),
        on_expiry: Some(on_expiry(sandbox)),
        keep: None,
    };
    tenant.monitor.call(UPDATE_SANDBOX.at([&sandbox.id.to_string()]), &request).await
}

pub async fn resume(tenant: &Tenant, sandbox: &SandboxInfo) -> Result<()> {
    run_for(tenant, sandbox, Timeout::default()).await.map(drop)
}

pub fn check_runs(sandbox: &SandboxInfo) -> Result<()> {
    if labels::is_paused(sandbox) { Err(paused()) } else { Ok(()) }
}

fn paused() -> Error {
    ErrorKind::WrongState.because("the sandbox is paused")
}

impl Api {
    /// It resumes the sandbox, and never shortens its life.
    pub async fn connect(&self, sandbox: &SandboxInfo, request: Request) -> Result<Value> {
        check_keeps_memory(request.memory)?;
        let vcpus = request.vcpus.filter(|&vcpus| vcpus != sandbox.vcpus);
        let memory_mib = request.memory_mib.filter(|&size| size != sandbox.memory_mib);
        refuse("changing a sandbox's size", &json!(vcpus.map(u64::from).or(memory_mib)))?;
        if sandbox.expires_in_ms.unwrap_or(0) < request.timeout.millis() {
            return Ok(self.handle(&run_for(&self.tenant, sandbox, request.timeout).await?));
        }
        Ok(self.handle(sandbox))
    }

    pub async fn set_timeout(&self, sandbox: &SandboxInfo, request: Request) -> Result<()> {
        check_runs(sandbox)?;
        run_for(&self.tenant, sandbox, request.timeout).await.map(drop)
    }

    /// It is durable when this returns, and then stays until it is killed.
    pub async fn pause(&self, sandbox: &SandboxInfo, request: Request) -> Result<()> {
        check_keeps_memory(request.memory)?;
        check_runs(sandbox)?;
        let id = sandbox.id.to_string();
        // Should the caller leave now, the monitor suspends it all the same.
        let request = UpdateRequest {
            labels: Some([(labels::END.into(), Some(Timeout(Some(0)).end()))].into()),
            ttl_ms: Some(0),
            on_expiry: Some(OnExpiry::Suspend),
            keep: None,
        };
        self.tenant.monitor.call(UPDATE_SANDBOX.at([&id]), &request).await?;
        self.tenant.monitor.call(SUSPEND.at([&id]), &Empty {}).await
    }
}
