//! Keeps a tenant's requests for one volume apart, so that none finds it held by another's passing sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use coppice_api::{ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct VolumeLocks(Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl VolumeLocks {
    pub async fn read(&self, volume: &str) -> Result<OwnedRwLockReadGuard<()>> {
        wait(volume, self.of(volume).read_owned()).await
    }

    pub async fn write(&self, volume: &str) -> Result<OwnedRwLockWriteGuard<()>> {
        wait(volume, self.of(volume).write_owned()).await
    }

    fn of(&self, volume: &str) -> Arc<RwLock<()>> {
        let mut all = self.0.lock();
        all.retain(|_, lock| lock.strong_count() > 0);
        let lock = all.get(volume).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(volume.into(), Arc::downgrade(&lock));
        lock
    }
}

async fn wait<Guard>(volume: &str, guard: impl Future<Output = Guard>) -> Result<Guard> {
    tokio::time::timeout(PATIENCE, guard).await.map_err(|_| {
        let why = format_args!("other requests have held the volume {volume:?} for a minute");
        ErrorKind::Conflict.because(why)
    })
}
