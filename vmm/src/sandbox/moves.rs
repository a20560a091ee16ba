//! Moving on the tree: checkpoint, rollback and fork.

use std::path::Path;
use std::sync::Arc;

use coppice_snapshot::file::Paths;
use coppice_snapshot::{Memory, SnapshotId};
use serde::Serialize;

use super::{Access, Claim, GiveUp, Lifecycle, Options, PATIENT, Sandbox, State, Tags, deleted};
use crate::error::{ErrorKind, Result};
use crate::snapshot::Moved;
use crate::store::SnapshotHandle;
use crate::tenant::Operation;
use crate::vm::{CallEnd, Verification};

/// A new snapshot.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its id.
    pub id: SnapshotId,
    /// Its parent in the tree.
    pub parent: Option<SnapshotId>,
    /// How much it differs from the snapshot that the sandbox stood on.
    #[serde(flatten)]
    pub moved: Moved,
}

/// Where a rollback went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Rollback {
    /// The snapshot that the sandbox stands on, unless that has been deleted from the tree.
    pub snapshot: Option<SnapshotId>,
    /// Its name.
    pub name: Option<String>,
    /// How much had to change.
    #[serde(flatten)]
    pub moved: Moved,
}

/// The children of a fork.
#[non_exhaustive]
pub struct Fork {
    /// The snapshot that they stand on.
    pub snapshot: SnapshotId,
    /// The children.
    pub sandboxes: Vec<Sandbox>,
}

impl Sandbox {
    /// Takes a snapshot and stands on it. Waits for an atomic call, but not for others.
    pub fn checkpoint(&self, tags: Tags) -> Result<Checkpoint> {
        self.checkpoint_unless(tags, false, PATIENT)
    }

    /// As [`Self::checkpoint`], unless `give_up` says so while it waits. With `aside`, its default
    /// rollback stays where it was: with [`Self::rollback_aside`], that makes a transaction of calls.
    pub fn checkpoint_unless(
        &self,
        tags: Tags,
        aside: bool,
        give_up: GiveUp<'_>,
    ) -> Result<Checkpoint> {
        tags.check()?;
        let _pass = self.enter_gate(Claim::new(Access::Shared, "a checkpoint"), give_up)?;
        let stand = !aside;
        let timer = self.tenant.metrics.start(Operation::Checkpoint);
        self.tenant.make_room();
        let mut state = self.inner.state.lock();
        state.machine.check_can_roll_back()?;
        self.tenant.registry.lock().check_snapshot_fits(Some(self.id()), &tags)?;
        let dirty_baseline = state.vm().ok().and_then(|vm| vm.dirty_baseline());
        let (snapshot, stored) = self.capture(&mut state)?;

        let mut registry = self.tenant.registry.lock();
        let id = registry.add_snapshot(self.id(), snapshot.clone(), &tags)?;
        let left = if stand {
            registry.tree.stand(self.id(), id)
        } else {
            registry.tree.keep(self.id(), id);
            None
        };
        let parent = registry.tree.get(id).and_then(|node| node.parent());
        drop(registry);

        let rollback_target = if stand {
            state.rollback_target.replace(snapshot.clone())
        } else {
            state.rollback_target.clone()
        };
        self.tenant.note_change(self.id());
        drop((state, left));
        let moved = snapshot
            .resident()
            .zip(rollback_target.and_then(|rollback_target| rollback_target.resident()))
            .and_then(|(new, old)| {
                // The capture has counted the pages, unless an atomic call or a wake came between.
                let counted = || Moved { pages: stored, blocks: new.blocks_unlike(&old) };
                if dirty_baseline == Some(old.id) { Some(counted()) } else { new.difference(&old) }
            });
        let moved = moved.unwrap_or(Moved { pages: stored, blocks: 0 });
        timer.finish(stored);
        Ok(Checkpoint { id, parent, moved })
    }

    /// Goes to any snapshot, by id or name; by default to the one that it last took or went to.
    /// Calls under way end as [interrupted](ErrorKind::InterruptedByRollback).
    pub fn rollback(&self, snapshot: Option<&str>) -> Result<Rollback> {
        self.go_back(snapshot, true)
    }

    /// Becomes what a snapshot is, but goes on standing where it did.
    pub fn rollback_aside(&self, snapshot: &str) -> Result<Rollback> {
        self.go_back(Some(snapshot), false)
    }

    fn go_back(&self, snapshot: Option<&str>, stand: bool) -> Result<Rollback> {
        let timer = self.tenant.metrics.start(Operation::Rollback);
        let mut state = self.inner.state.lock();
        self.tenant.check_open()?;
        if matches!(state.lifecycle, Lifecycle::Deleted) {
            return Err(deleted());
        }
        state.machine.check_can_roll_back()?;
        let named = snapshot
            .map(|name| self.tenant.registry.lock().snapshot(name, Some(self.id())))
            .transpose()?;
        let target =
            named.as_ref().map(|(_, target)| target).or(state.rollback_target.as_ref()).cloned();
        let target = target.ok_or_else(|| {
            ErrorKind::WrongState
                .because("the sandbox has no snapshot to go back to; checkpoint it first")
        })?;
        let was_cold = target.resident().is_none();
        self.tenant.load_snapshot(&target)?.check()?;

        // From here on the sandbox is at the target, even if it cannot be given a VM there.
        let mut registry = self.tenant.registry.lock();
        let named = named.filter(|_| stand);
        let left = named.and_then(|(id, _)| registry.tree.stand(self.id(), id));
        let snapshot = registry.tree.position(self.id());
        let name = snapshot.and_then(|id| registry.tree.get(id)?.name().map(String::from));
        drop(registry);
        let rollback_target = stand.then(|| state.rollback_target.replace(target.clone()));
        let moved = self.move_to(&mut state, &target);
        let moved =
            moved.map_err(|error| error.context("the sandbox is rolled back, but suspended"))?;
        drop((state, left, rollback_target));
        if was_cold {
            self.tenant.make_room();
        }
        timer.finish(moved.pages);
        Ok(Rollback { snapshot, name, moved })
    }

    /// Makes the sandbox `target`: in place if it has a VM that can go there, else in a new one.
    /// If that cannot be had either, it is left suspended there, and the error says why.
    pub(super) fn move_to(&self, state: &mut State, target: &Arc<SnapshotHandle>) -> Result<Moved> {
        state.timeline += 1;
        self.inner.gate.touch();
        let mut user_paused = false;
        if let Ok(vm) = state.vm() {
            user_paused = vm.bus().is_user_paused();
            // A VM whose restore fails is left stopped, and replaced like one that cannot move.
            let snapshot = target.resident().filter(|snapshot| vm.can_move_to(snapshot));
            match snapshot.map(|snapshot| vm.pause().restore(&snapshot)) {
                Some(Ok(moved)) => return Ok(moved),
                Some(Err(error)) => self.tenant.warn(format_args!(
                    "{} gets a new VM, since a rollback in place failed: {error}",
                    self.id()
                )),
                None => {}
            }
        }
        state.machine = target.machine.clone();
        self.set_lifecycle(state, Lifecycle::Suspended(target.clone()), CallEnd::RolledBack);
        self.wake_if_room(state, 1, user_paused).map(|pages| Moved { pages, blocks: 0 })
    }

    /// Makes `count` sandboxes that go on from here. Where its own rollback goes does not change.
    pub fn fork(&self, count: usize) -> Result<Fork> {
        self.fork_with(std::iter::repeat_n(Options::default(), count))
    }

    /// As [`Self::fork`], with options for each child. Either all are made or none. Those for which
    /// no place is free are born suspended.
    pub fn fork_with(&self, children: impl ExactSizeIterator<Item = Options>) -> Result<Fork> {
        self.fork_unless(children, PATIENT)
    }

    /// As [`Self::fork_with`], unless `give_up` says so while it waits.
    pub fn fork_unless(
        &self,
        children: impl ExactSizeIterator<Item = Options>,
        give_up: GiveUp<'_>,
    ) -> Result<Fork> {
        if children.len() == 0 {
            return Err(ErrorKind::BadRequest.because("a fork needs a count of at least 1"));
        }
        let pass = self.enter_gate(Claim::new(Access::Shared, "a fork"), give_up)?;
        let timer = self.tenant.metrics.start(Operation::Fork);
        self.tenant.make_room();
        let mut state = self.inner.state.lock();
        state.machine.check_can_roll_back()?;
        self.tenant.registry.lock().check_sandboxes_fit(children.len())?;
        let (snapshot, stored) = self.capture(&mut state)?;
        let children = children.map(|child| self.inner.pass_settings_to(child));
        let (id, children) = self.tenant.add_fork(self.id(), &snapshot, children)?;
        drop((state, pass));

        let mut waking =
            children.iter().filter(|(_, suspended)| !suspended).map(|(child, _)| child);
        let count = waking.clone().count().min(self.tenant.limits.max_running);
        let copied = waking.try_fold(0, |copied, child| {
            child
                .wake_if_room(&mut child.inner.state.lock(), count, false)
                .map(|pages| copied + pages)
        });
        let sandboxes: Vec<_> = children.into_iter().map(|(child, _)| child).collect();
        let copied = copied.inspect_err(|_| sandboxes.iter().for_each(Sandbox::discard))?;

        timer.finish(stored + copied);
        Ok(Fork { snapshot: id, sandboxes })
    }

    /// Pauses it, and compares all its memory and disks with what they were at its last checkpoint
    /// or restore, to find any change that is not tracked.
    pub fn verify(&self) -> Result<Verification> {
        self.verify_unless(PATIENT)
    }

    /// As [`Self::verify`], unless `give_up` says so while it waits.
    pub fn verify_unless(&self, give_up: GiveUp<'_>) -> Result<Verification> {
        let _pass = self.enter_gate(Claim::new(Access::Shared, "a verify"), give_up)?;
        self.wake(give_up)?.vm()?.pause().verify()
    }

    /// Writes it to two files, which [`Tenant::load`](crate::Tenant::load) reads. They hold what
    /// was written to copy-on-write drives, and refer to the drives' files by path.
    pub fn save(&self, state_file: &Path, memory_file: &Path) -> Result<()> {
        self.save_since(Paths { state: state_file, memory: memory_file }, None)
    }

    /// As [`Self::save`], but the memory file is sparse, with only the pages that have changed
    /// since the sandbox was last saved or loaded. A memory file that exists is taken to be that
    /// earlier one, and is brought up to date.
    pub fn save_changes(&self, state_file: &Path, memory_file: &Path) -> Result<()> {
        let exists = memory_file.metadata().is_ok_and(|file| file.len() > 0);
        let since = self.inner.state.lock().saved.clone().filter(|_| !exists);
        self.save_since(Paths { state: state_file, memory: memory_file }, since)
    }

    fn save_since(&self, paths: Paths<'_>, since: Option<Memory>) -> Result<()> {
        let pass = self.enter_gate(Claim::new(Access::Shared, "a save"), PATIENT)?;
        let (handle, _) = self.capture(&mut self.inner.state.lock())?;
        drop(pass);
        let snapshot = self.tenant.load_snapshot(&handle)?;
        if since.as_ref().is_some_and(|since| !since.shares_base(&snapshot.memory)) {
            return Err(ErrorKind::WrongState.because("the sandbox has moved to another machine's snapshot since it was last saved; save all of it"));
        }
        snapshot.save(
            paths,
            since.as_ref(),
            self.inner.resources.endpoints.clone(),
            &self.tenant.digests,
        )?;
        self.mark_saved(snapshot.memory.clone());
        Ok(())
    }

    pub(crate) fn mark_saved(&self, memory: Memory) {
        self.inner.state.lock().saved = Some(memory);
    }
}
