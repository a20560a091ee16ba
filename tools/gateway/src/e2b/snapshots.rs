//! Snapshots, which are durable and stay until they are deleted, and rolling back to them.

use coppice_api::routes::{CHECKPOINT, DELETE_SNAPSHOT, GET_SNAPSHOT, LIST_SNAPSHOTS, ROLLBACK};
use coppice_api::{
    CheckpointRequest, Error, ErrorKind, Labels, Result, RollbackRequest, SandboxInfo, SnapshotId,
    SnapshotInfo, host,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::lifetime::check_runs;
use super::{Api, built, check_keeps_memory};
use crate::keys::random_hex;
use crate::labels;

#[derive(Deserialize)]
pub struct Taking {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    snapshot: String,
}

pub fn describe(id: SnapshotId, all: &Labels) -> Value {
    json!({"snapshotID": id, "names": all.get(labels::NAME).into_iter().collect::<Vec<_>>()})
}

impl Api {
    pub async fn snapshot(&self, sandbox: &SandboxInfo, taking: Taking) -> Result<Value> {
        check_keeps_memory(taking.memory)?;
        if let Some(name) = &taking.name
            && !self.builds_of(built::split_tag(name).0).await?.is_empty()
        {
            return Err(ErrorKind::Conflict.because(format_args!("{name:?} names a template")));
        }
        let mut all = sandbox.labels.clone();
        all.retain(|label, _| label == labels::TEMPLATE);
        all.insert(labels::STARTED.into(), format!("{:.6}", jiff::Timestamp::now()));
        all.extend(taking.name.map(|name| (labels::NAME.into(), name)));
        // A user's name may be used again, and need not fit the monitor's rules.
        let name = Some(format!("e2b-{}", random_hex().map_err(host("name the snapshot"))?));
        let request = CheckpointRequest { name, labels: Some(all.clone()), ..Default::default() };
        let taken =
            self.tenant.monitor.call(CHECKPOINT.at([&sandbox.id.to_string()]), &request).await?;
        Ok(describe(taken.id, &all))
    }

    pub async fn roll_back(
        &self,
        sandbox: &SandboxInfo,
        Rollback { snapshot }: Rollback,
    ) -> Result<()> {
        check_runs(sandbox)?;
        let snapshot = Some(self.find_snapshot(&snapshot).await?.to_string());
        let request = RollbackRequest { snapshot, aside: None };
        self.tenant.monitor.call(ROLLBACK.at([&sandbox.id.to_string()]), &request).await.map(drop)
    }

    pub async fn delete_snapshot(&self, id_or_name: &str) -> Result<()> {
        let id = self.find_snapshot(id_or_name).await?.to_string();
        self.tenant.monitor.call(DELETE_SNAPSHOT.at([&id]), &()).await
    }

    /// Newest first.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let _turn = self.tenant.listing.lock().await;
        let all = self.tenant.monitor.call(LIST_SNAPSHOTS.at([]), &()).await?.snapshots;
        Ok(all.into_iter().rev().filter(is_ours).collect())
    }

    /// The newest that has this name, be it a template's.
    pub async fn named_snapshot(&self, name: &str) -> Result<Option<SnapshotId>> {
        let has_name = |it: &SnapshotInfo| {
            it.labels.get(labels::NAME).is_some_and(|own| own == name)
                || built::answers_to(it, name)
        };
        Ok(self.snapshots().await?.into_iter().find(has_name).map(|snapshot| snapshot.id))
    }

    async fn find_snapshot(&self, id_or_name: &str) -> Result<SnapshotId> {
        let found = match id_or_name.parse::<SnapshotId>() {
            Ok(id) => is_ours(&self.tenant.monitor.call(GET_SNAPSHOT.at([id_or_name]), &()).await?)
                .then_some(id),
            Err(_) => self.named_snapshot(id_or_name).await?,
        };
        found.ok_or_else(|| Error::missing("snapshot", id_or_name))
    }
}

fn is_ours(snapshot: &SnapshotInfo) -> bool {
    snapshot.labels.contains_key(labels::TEMPLATE)
}
