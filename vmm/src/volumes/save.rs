//! Making a deleted sandbox's drives the contents of its volumes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_api::{ErrorKind, Result};
use coppice_machine::VolumeCopy;
use coppice_store::Room;

use super::{Volumes, Workshop};
use crate::sandbox::{Failures, LastState, SandboxInner};

/// After a failure, which is most likely a full disk.
const RETRY: Duration = Duration::from_secs(30);
/// A flush can fail for want of the host's memory or time. After so many, the guest is to blame.
const MOST_FLUSHES: u8 = 3;

impl Volumes {
    /// Saves the volumes of a doomed sandbox, and removes it. If that fails, it stays. The error is
    /// [`ErrorKind::StateLost`] if it has gone, and its volumes have all that could be saved.
    pub fn save(&self, sandbox: &Arc<SandboxInner>) -> Result<()> {
        let id = sandbox.id;
        let mut failures = sandbox.retirement.saving.lock();
        let loss = self.write_volumes(sandbox, &mut failures).map_err(|error| {
            failures.last = Some(Instant::now());
            error.context(format_args!("{id} stays until its volumes can be saved"))
        });
        if let Some(loss) = loss.inspect_err(|error| tracing::warn!("{error}"))? {
            let why =
                format!("{id} is deleted, but its volumes may lack its latest writes: {loss}");
            tracing::warn!("{why}");
            sandbox.retirement.loss.get_or_init(|| why);
        }
        let handover = self.handover.lock();
        self.table.remove(sandbox);
        drop(handover);
        self.durability.flush_deletions()?;
        sandbox.retirement.loss.get().map_or(Ok(()), |why| Err(ErrorKind::StateLost.because(why)))
    }

    /// The same for every one that nobody waits for.
    pub(super) fn save_doomed(&self) {
        let writers = self.services.catalog.lock().holders.writers();
        for sandbox in writers.into_iter().filter_map(|id| self.table.get(id)) {
            let failures = sandbox.retirement.saving.try_lock().map(|failures| *failures);
            let is_due = |failures: Failures| failures.last.is_none_or(|at| at.elapsed() > RETRY);
            if sandbox.retirement.is_doomed() && failures.is_some_and(is_due) {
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
    fn write_volumes(
        &self,
        sandbox: &Arc<SandboxInner>,
        failures: &mut Failures,
    ) -> Result<Option<String>> {
        let Some(LastState { handle, mut loss }) = sandbox.retire()? else { return Ok(None) };
        if sandbox.has_record() {
            // Or a crash could bring back an older state, to be saved over this one. A store with no
            // room for it may still have room for the volumes.
            let _ = self.durability.persist_sandbox(sandbox);
        }
        let store = self.durability.store()?;
        let is_its_own = |copy: &&VolumeCopy| {
            copy.writer == sandbox.id && store.is_writer(&copy.name, sandbox.id)
        };
        for (index, config) in handle.machine.config.drives.iter().enumerate() {
            let Some(copy) = config.volume.as_ref().filter(is_its_own) else { continue };
            self.durability.make_room();
            let workshop = Workshop::at(&self.table, handle.clone(), &self.services.shutdown)?;
            let drive = match workshop.flush(index)? {
                Ok(()) => workshop.drive(&config.id)?,
                Err(error) if failures.of_flushes + 1 < MOST_FLUSHES => {
                    failures.of_flushes += 1;
                    return Err(error);
                }
                // The journal makes this as good as a disk whose power was cut.
                Err(error) => {
                    loss = Some(format!("its guest could not flush them: {error}"));
                    store.load(&handle)?.drives[index].clone()
                }
            };
            drop(workshop);
            let disk =
                store.add_disk(Room::Unlimited, |file, path, _| drive.export_to(file, path))?;
            store.set_contents(&copy.name, &disk)?;
        }
        Ok(loss)
    }
}
