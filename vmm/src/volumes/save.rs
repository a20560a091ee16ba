//! Making a deleted sandbox's drives the contents of its volumes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{Error, ErrorKind, Result};
use coppice_machine::Drive;
use coppice_store::{Room, SnapshotHandle};

use super::{Volumes, Workshop};
use crate::sandbox::SandboxInner;

/// After a failure, which is most likely a full disk.
const RETRY: Duration = Duration::from_secs(30);

impl Volumes {
    /// Saves the volumes of a doomed sandbox, and removes it. If the host fails, it stays. If its
    /// guest has, the error is [`ErrorKind::StateLost`], and comes after all that can be saved is.
    pub fn save(&self, sandbox: &SandboxInner) -> Result<()> {
        let mut last_failure = sandbox.retirement.saving.lock();
        let loss = self.write_volumes(sandbox).map_err(|error| {
            *last_failure = Some(Instant::now());
            error.context(format_args!("{} stays until its volumes can be saved", sandbox.id))
        });
        let loss = loss.inspect_err(|error| tracing::warn!("{error}"))?;
        let handover = self.handover.lock();
        self.table.remove(sandbox);
        drop(handover);
        self.durability.flush_deletions()?;
        let Some(loss) = loss else { return Ok(()) };
        let why = format!(
            "{} is deleted, but its volumes may lack its latest writes: {loss}",
            sandbox.id
        );
        tracing::warn!("{why}");
        Err(ErrorKind::StateLost.because(why))
    }

    /// The same for every one that nobody waits for.
    pub fn save_doomed(&self) {
        let writers = self.services.catalog.lock().holders.writers();
        for sandbox in writers.into_iter().filter_map(|id| self.table.get(id)) {
            let last_failure = sandbox.retirement.saving.try_lock().map(|when| *when);
            let is_due =
                last_failure.is_some_and(|it| it.is_none_or(|when| when.elapsed() > RETRY));
            if sandbox.retirement.is_doomed() && is_due {
                // It has logged any failure.
                let _ = self.save(&sandbox);
            }
        }
    }

    pub(super) fn doomed_writer(&self, volume: &str) -> Option<Arc<SandboxInner>> {
        let writer = self.services.catalog.lock().holders.writer(volume)?;
        self.table.get(writer).filter(|sandbox| sandbox.retirement.is_doomed())
    }

    /// Returns why they may lack something.
    fn write_volumes(&self, sandbox: &SandboxInner) -> Result<Option<String>> {
        let Some(last) = sandbox.retire()? else { return Ok(None) };
        let mut loss = last.stop_reason.map(|reason| format!("its guest had stopped: {reason}"));
        let Some(state) = last.handle else { return Ok(loss) };
        let store = self.durability.store()?;
        for name in sandbox.written_volumes().filter(|name| store.volume(name).is_ok()) {
            let drives = &state.machine.config.drives;
            // It has none if it was rolled back to another sandbox's snapshot.
            let index = drives.iter().rposition(|drive| drive.volume.as_deref() == Some(name));
            let Some(index) = index else { continue };
            let drive = match self.flushed(&state, index).or_else(|_| self.flushed(&state, index)) {
                // The journal makes this as good as a disk whose power was cut.
                Err(error) if is_the_guests(&error) => {
                    loss = Some(format!("its guest could not flush them: {error}"));
                    store.load(&state)?.drives[index].clone()
                }
                flushed => flushed?,
            };
            let disk =
                store.add_disk(Room::Unlimited, |file, path, _| drive.export_to(file, path))?;
            store.set_volume(name, &disk, true)?;
        }
        Ok(loss)
    }

    fn flushed(&self, state: &Arc<SnapshotHandle>, index: usize) -> Result<Drive> {
        self.durability.make_room();
        let workshop = Workshop::at(&self.table, state.clone(), &self.services.shutdown)?;
        workshop.flush(index)?;
        workshop.drive(&state.machine.config.drives[index].id)
    }
}

fn is_the_guests(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::GuestFailed | ErrorKind::BadRequest)
}
