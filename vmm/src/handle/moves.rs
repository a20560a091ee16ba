//! Checkpoint, rollback, fork and adopt, and saving to files.

use std::path::Path;
use std::sync::Arc;

use coppice_api::{
    Checkpoint, ErrorKind, Moved, Result, Rollback, SnapshotId, SnapshotInfo, Verification,
};
use coppice_snapshot::file::Paths;
use coppice_store::SnapshotHandle;

use super::Sandbox;
use crate::metrics::Operation;
use crate::sandbox::{Call, CheckpointOptions, Options, Outcome, RollbackOptions};

/// The children of a fork.
#[non_exhaustive]
pub struct Fork {
    /// The snapshot that they stand on.
    pub snapshot: SnapshotId,
    /// The children.
    pub sandboxes: Vec<Sandbox>,
}

impl Sandbox {
    /// Describes the snapshot that an id or a name means to it: its own names come first, and then
    /// those of its ancestors.
    pub fn snapshot(&self, id_or_name: &str) -> Result<SnapshotInfo> {
        self.durability.describe(id_or_name, Some(self.id()))
    }

    /// Takes a snapshot and stands on it. Waits for an atomic call, but not for others. With a store,
    /// one that has a name is durable when this returns.
    pub fn checkpoint(&self, options: impl Into<CheckpointOptions>) -> Result<Checkpoint> {
        let options = options.into();
        let is_named = options.tags.name.is_some();
        let _change = self.begin_change()?;
        self.durability.make_room();
        let checkpoint = self.inner.checkpoint(options, &self.cancel)?;
        if is_named {
            self.durability.persist_named(checkpoint.id)?;
        }
        Ok(checkpoint)
    }

    /// Goes to any snapshot, by id or name; by default to the one that it last took or went to.
    /// Calls under way end as [interrupted](ErrorKind::InterruptedByRollback).
    pub fn rollback<'a>(&self, options: impl Into<RollbackOptions<'a>>) -> Result<Rollback> {
        let _change = self.begin_change()?;
        let rollback = self.inner.rollback(options.into())?;
        // The target may have come from the store.
        self.durability.make_room();
        Ok(rollback)
    }

    /// Makes `count` sandboxes that go on from here. Where its own rollback goes does not change.
    pub fn fork(&self, count: usize) -> Result<Fork> {
        self.fork_with(std::iter::repeat_n(Options::default(), count))
    }

    /// As [`Self::fork`], with options for each child. Either all are made or none. Those for which
    /// no run slot is free are born suspended.
    pub fn fork_with(&self, children: impl ExactSizeIterator<Item = Options>) -> Result<Fork> {
        if children.len() == 0 {
            return Err(ErrorKind::BadRequest.because("a fork needs a count of at least 1"));
        }
        self.inner.report_loss()?;
        let services = self.inner.services();
        let timer = services.metrics.start(Operation::Fork);
        self.durability.make_room();
        let mut children = children.peekable();
        let first_runs = children.peek().is_some_and(|child| !child.suspended);
        let point = self.inner.fork_point(children.len(), first_runs, None, &self.cancel)?;
        let mut is_to_run = Vec::new();
        let children = children.inspect(|child| is_to_run.push(!child.suspended));
        let (snapshot, children) = self.table.add_fork(&self.inner, &point.snapshot, children)?;
        let mut pages = point.pages;
        drop(point);

        let waking = children.iter().zip(is_to_run).filter(|(_, runs)| *runs);
        let siblings = waking.clone().count().min(services.run_slots.cap).saturating_sub(1);
        for (child, _) in waking {
            let delete_all = |_: &_| children.iter().for_each(|child| self.table.delete(child));
            pages += child.start_if_room(siblings).inspect_err(delete_all)?;
        }
        timer.finish(pages);
        Ok(Fork { snapshot, sandboxes: children.into_iter().map(|it| self.sibling(it)).collect() })
    }

    /// Goes on as `fork` is now, which stays as it is. It keeps its id, name and settings, and where
    /// its rollback goes. Calls under way end as after a rollback.
    pub fn adopt(&self, fork: &Self) -> Result<Moved> {
        if fork.id() == self.id() {
            return Err(ErrorKind::BadRequest.because("a sandbox cannot adopt itself"));
        }
        let _change = self.begin_change()?;
        let state = fork.with_cancel(&self.cancel).present_state();
        let state =
            state.map_err(|error| error.context(format_args!("cannot adopt {}", fork.id())));
        let moved = self.inner.adopt(&state?)?;
        self.durability.make_room();
        Ok(moved)
    }

    /// A snapshot of it that is in no tree.
    pub(crate) fn present_state(&self) -> Result<Arc<SnapshotHandle>> {
        self.inner.report_loss()?;
        self.durability.make_room();
        Ok(self.inner.fork_point(0, false, None, &self.cancel)?.snapshot)
    }

    /// Runs a call in a fork that lasts no longer than the call.
    pub(crate) fn exec_in_throwaway(&self, call: &Call) -> Result<Outcome> {
        let mut options = Options { ephemeral: true, ..Options::default() };
        options.tags.labels.insert("coppice".into(), "tool".into());

        self.inner.report_loss()?;
        self.durability.make_room();
        let point = self.inner.fork_point(1, true, call.timeout, &self.cancel)?;
        let (_, children) =
            self.table.add_fork(&self.inner, &point.snapshot, [options].into_iter())?;
        drop(point);
        let outcome = self.sibling(children[0].clone()).with_cancel(&self.cancel).exec(call);
        self.table.delete(&children[0]);
        outcome
    }

    /// Pauses it, and compares all its memory and disks with what they were at its last checkpoint
    /// or restore, to find any change that is not tracked.
    pub fn verify(&self) -> Result<Verification> {
        self.inner.report_loss()?;
        self.durability.make_room();
        self.inner.verify(&self.cancel)
    }

    /// Writes it to two files, which [`Tenant::load`](crate::Tenant::load) reads. They hold what
    /// was written to copy-on-write drives, and refer to the drives' files by path.
    pub fn save(&self, state_file: &Path, memory_file: &Path) -> Result<()> {
        self.inner.report_loss()?;
        self.inner.save(Paths { state: state_file, memory: memory_file }, None, &self.cancel)
    }

    /// As [`Self::save`], but the memory file is sparse, with only the pages that have changed
    /// since the sandbox was last saved or loaded. A memory file that exists is taken to be that
    /// earlier one, and is brought up to date.
    pub fn save_changes(&self, state_file: &Path, memory_file: &Path) -> Result<()> {
        self.inner.report_loss()?;
        let exists = memory_file.metadata().is_ok_and(|file| file.len() > 0);
        let since = self.inner.last_saved().filter(|_| !exists);
        self.inner.save(Paths { state: state_file, memory: memory_file }, since, &self.cancel)
    }
}
