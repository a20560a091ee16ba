//! A node's start, after it may have been given up for lost.
//!
//! It then deletes what has been rescued, keeps the rest, and goes on as a new store. So a sandbox that
//! was never in the registry comes back with its node, and none is ever in two places.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use coppice_api::Subject;

use super::files::Folder;
use super::rescue::{note_tag, parse_tag};
use super::tenant::{self, Tenant};
use super::{Node, TICK, explain};
use crate::members::{Standing, StoreId};

const ID: &str = "store.json";

/// Makes one if the home has none.
pub fn store_id(home: &Path) -> Result<StoreId> {
    match folder(home)?.read(ID)? {
        Some(id) => Ok(id),
        None => new_store_id(home),
    }
}

fn new_store_id(home: &Path) -> Result<StoreId> {
    let id = StoreId(coppice_api::SandboxId::random().bits());
    folder(home)?.write(ID, &id).map(|()| id)
}

fn folder(home: &Path) -> Result<Folder> {
    Folder::open(home.join("fleet"))
}

impl Node {
    pub(super) async fn rejoin(mut self) -> Result<Self> {
        let old = self.store;
        if self.members().get(old).is_none_or(|member| member.is_alive()) {
            return Ok(self);
        }
        tracing::warn!(store = %old, "this node was given up for lost, and waits for the end of its rescue");
        while let Err(error) = self.drop_rescued().await {
            tracing::warn!("cannot rejoin yet: {error}");
            tokio::time::sleep(TICK).await;
        }
        self.store = new_store_id(&self.home)?;
        // Either does no harm if it stays.
        let _ = self.cluster.leave(old).await;
        let _ = self.with_depot(move |depot| depot.own.withdraw(&note_tag(old))).await;
        Ok(self)
    }

    async fn drop_rescued(&self) -> coppice_api::Result<()> {
        let store = self.store;
        let mut view = self.view.clone();
        // The sender lasts as long as the process.
        let _ = view
            .wait_for(|all| all.get(store).is_none_or(|it| it.standing == Standing::Replaced))
            .await;
        let note = self.with_depot(move |depot| depot.own.read_note(&note_tag(store))).await?;
        let rescued: HashSet<_> = note.lines().filter_map(|tag| parse_tag(store, tag)).collect();
        for tenant in self.tenants() {
            let of_tenant = rescued.iter().filter(|(name, _)| *name == tenant.name);
            self.drop_from(&tenant, of_tenant.map(|(_, subject)| *subject).collect()).await?;
        }
        Ok(())
    }

    async fn drop_from(
        &self,
        tenant: &Tenant,
        mut gone: HashSet<Subject>,
    ) -> coppice_api::Result<()> {
        // One that was arriving when the node was lost may have stayed with its sender.
        let inventory = tenant.inventory().await?;
        let kept: Vec<_> = tenant::sandboxes(&inventory).filter(|it| !gone.contains(it)).collect();
        if !kept.is_empty() {
            gone.extend(self.held_elsewhere(&tenant.name, kept).await?);
        }
        for subject in gone {
            tenant.delete(subject).await?;
            tenant.departures.remove(&subject.to_string()).map_err(explain)?;
        }
        Ok(())
    }
}
