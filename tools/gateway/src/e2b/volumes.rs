//! E2B's volumes are the monitor's. A volume's id is its name.

use std::collections::BTreeSet;

use coppice_api::routes::{CREATE_VOLUME, DELETE_VOLUME, GET_VOLUME, LIST_VOLUMES};
use coppice_api::{Result, VolumeInfo, VolumeMount, VolumeRequest, bad_request};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OwnedRwLockWriteGuard;

use super::Api;

/// As many as a monitor takes.
const MAX_MOUNTS: usize = 8;

#[derive(Deserialize)]
pub struct NewVolume {
    name: String,
}

#[derive(Deserialize)]
pub struct Mount {
    name: String,
    path: String,
}

impl From<Mount> for VolumeMount {
    fn from(Mount { name, path }: Mount) -> Self {
        Self { name, path, read_only: false }
    }
}

/// What the token for a volume's files is signed over.
pub fn subject(volume: &str) -> String {
    format!("volume {volume}")
}

fn describe(volume: &VolumeInfo) -> Value {
    json!({"volumeID": volume.name, "name": volume.name})
}

impl Api {
    pub async fn create_volume(&self, NewVolume { name }: NewVolume) -> Result<Value> {
        let request = VolumeRequest { name, size_mib: None };
        Ok(self.with_token(&self.tenant.monitor.call(CREATE_VOLUME.at([]), &request).await?))
    }

    pub async fn find_volume(&self, name: &str) -> Result<Value> {
        Ok(self.with_token(&self.tenant.monitor.call(GET_VOLUME.at([name]), &()).await?))
    }

    pub async fn list_volumes(&self) -> Result<Value> {
        let all = self.tenant.monitor.call(LIST_VOLUMES.at([]), &()).await?.volumes;
        Ok(all.iter().map(describe).collect())
    }

    pub async fn delete_volume(&self, name: &str) -> Result<()> {
        let _alone = self.tenant.volumes.write(name).await?;
        self.tenant.monitor.call(DELETE_VOLUME.at([name]), &()).await
    }

    /// Waits for the requests that are reading or writing these volumes' files.
    pub async fn claim(&self, mounts: &[VolumeMount]) -> Result<Vec<OwnedRwLockWriteGuard<()>>> {
        if mounts.len() > MAX_MOUNTS {
            return Err(bad_request(format_args!("a sandbox has at most {MAX_MOUNTS} volumes")));
        }
        let mut claims = Vec::new();
        // In one order, so that no two requests wait for each other.
        for name in mounts.iter().map(|mount| &mount.name).collect::<BTreeSet<_>>() {
            claims.push(self.tenant.volumes.write(name).await?);
        }
        Ok(claims)
    }

    fn with_token(&self, volume: &VolumeInfo) -> Value {
        let mut described = describe(volume);
        described["token"] = self.key.sign(&subject(&volume.name)).into();
        // With none, a client that has no URL for volumes would send the token and its files to E2B.
        described["domain"] = self.gateway.domain.as_str().into();
        described
    }
}
