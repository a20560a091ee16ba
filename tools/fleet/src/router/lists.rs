//! Lists, which are put together from every node's. None is ever given in part.

use std::collections::{BTreeMap, BTreeSet};

use coppice_api::routes::{LIST_IMAGES, LIST_SNAPSHOTS, STORE_USAGE};
use coppice_api::{Audit, AuditQuery, ErrorKind, Images, Result, Sandboxes, Snapshots, StoreUsage};
use coppice_gateway::monitor;
use http::Method;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Errand;
use super::locate::{Until, decode};
use super::replay::Replay;
use crate::placement;

const USUAL_AUDIT_LINES: usize = 1000;

impl Errand<'_> {
    pub async fn list_sandboxes(&self, target: &str) -> Result<Value> {
        let lists = self.ask_all::<Sandboxes>(target).await?;
        let all = lists.into_iter().flat_map(|list| list.sandboxes);
        let by_age: BTreeMap<_, _> = all.map(|it| ((it.created_us, it.id), it)).collect();
        Ok(json!(Sandboxes { sandboxes: by_age.into_values().collect() }))
    }

    pub async fn list_snapshots(&self) -> Result<Value> {
        let lists = self.ask_all::<Snapshots>(&LIST_SNAPSHOTS.at([]).path).await?;
        let all = lists.into_iter().flat_map(|list| list.snapshots);
        let mut snapshots: Vec<_> = all.collect();
        snapshots.sort_by_key(|it| (it.created_us, it.id));
        let mut seen = BTreeSet::new();
        snapshots.retain(|it| seen.insert(it.id));
        Ok(json!(Snapshots { snapshots }))
    }

    pub async fn read_audit(&self, target: &str) -> Result<Value> {
        let query: AuditQuery = target.split_once('?').unwrap_or_default().1.parse()?;
        let logs = self.ask_each::<Audit>(target).await?;
        let mut entries: Vec<_> = logs.into_iter().flat_map(|log| log.entries).collect();
        entries.sort_by_key(|entry| entry.time_ms);
        entries.drain(..entries.len().saturating_sub(query.limit.unwrap_or(USUAL_AUDIT_LINES)));
        Ok(json!(Audit { entries }))
    }

    pub async fn usage(&self) -> Result<Value> {
        let mut sum = StoreUsage::default();
        for part in self.ask_each::<StoreUsage>(&STORE_USAGE.at([]).path).await? {
            sum.layers += part.layers;
            sum.layer_bytes += part.layer_bytes;
            sum.max_layer_bytes += part.max_layer_bytes;
            sum.bases += part.bases;
            sum.base_bytes += part.base_bytes;
            sum.data_bytes += part.data_bytes;
            sum.golden_bytes += part.golden_bytes;
            sum.memory_bytes += part.memory_bytes;
            sum.max_memory_bytes += part.max_memory_bytes;
            sum.running += part.running;
        }
        Ok(json!(sum))
    }

    /// Every node has the same.
    pub async fn list_images(&self) -> Result<Value> {
        let request = Replay::bare(Method::GET, LIST_IMAGES.at([]).path);
        loop {
            let members = self.members();
            let ready: Vec<_> = members.alive().filter(|member| member.is_ready()).collect();
            let Some(member) = placement::sample(&ready, 1, &mut fastrand::Rng::new()).pop() else {
                self.pause(ErrorKind::Unavailable.because("no node is ready")).await?;
                continue;
            };
            match self.send(member, &request).await {
                Ok(response) => return Ok(json!(monitor::decode::<Images>(response).await?)),
                Err(failure) => self.pause(failure).await?,
            }
        }
    }

    /// A node's answer may be there twice.
    async fn ask_all<T: DeserializeOwned>(&self, target: &str) -> Result<Vec<T>> {
        let finds =
            self.survey(&Replay::bare(Method::GET, target.into()), Until::AllHaveAnswered).await?;
        finds.iter().map(|(_, json)| decode(json)).collect()
    }

    async fn ask_each<T: DeserializeOwned>(&self, target: &str) -> Result<Vec<T>> {
        let finds =
            self.survey(&Replay::bare(Method::GET, target.into()), Until::AllHaveAnswered).await?;
        let by_store: BTreeMap<_, _> =
            finds.into_iter().map(|(member, json)| (member.store, json)).collect();
        by_store.values().map(|json| decode(json)).collect()
    }
}
