//! Moving on the tree: checkpoint, rollback, fork and adopt.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::{Checkpoint, ErrorKind, LayerId, Moved, Result, Rollback, Verification};
use coppice_machine::{Drive, Snapshot};
use coppice_snapshot::Memory;
use coppice_snapshot::file::Paths;
use coppice_store::SnapshotHandle;
use coppice_vm::{CancelToken, Capture, Captured, Then};

use super::SandboxInner;
use super::call_gate::{Access, Claim, GatePass};
use super::lifecycle::Wake;
use super::options::{CheckpointOptions, Options, RollbackOptions};
use super::state::{Lifecycle, State, StateGuard};
use crate::metrics::Operation;

/// The sandbox as it is now.
pub(super) struct Present {
    pub handle: Arc<SnapshotHandle>,
    /// How many pages that stored.
    pub pages: usize,
    /// The snapshot from which those were counted.
    since: Option<LayerId>,
}

/// A parent that is held where it is, so that its children can be entered below it.
pub struct ForkPoint<'a> {
    pub snapshot: Arc<SnapshotHandle>,
    pub pages: usize,
    _state: StateGuard<'a>,
    _pass: GatePass<'a>,
}

impl SandboxInner {
    pub fn checkpoint(
        &self,
        options: CheckpointOptions,
        cancel: &CancelToken,
    ) -> Result<Checkpoint> {
        let CheckpointOptions { tags, aside } = options;
        tags.check()?;
        let _pass = self.enter_gate(Claim::new(Access::Shared, "a checkpoint"), cancel)?;
        let timer = self.services.metrics.start(Operation::Checkpoint);
        let mut state = self.state.lock();
        state.machine.check_can_roll_back()?;
        self.services.catalog.lock().check_snapshot_fits(Some(self.id), &tags)?;
        let present = self.with_locked_state(&mut state, |state| self.capture(state))?;

        let previous = state.rollback_target.clone();
        let mut catalog = self.services.catalog.lock();
        let id = catalog.add_snapshot(self.id, present.handle.clone(), &tags)?;
        if tags.lease.is_some() && !self.ephemeral {
            catalog.note_new_node(id);
        }
        let mut freed = None;
        if aside {
            catalog.tree.keep(self.id, id);
        } else {
            freed = catalog.tree.stand(self.id, id);
            state.rollback_target = Some(present.handle.clone());
            state.written = None;
        }
        let parent = catalog.tree.get(id).and_then(|node| node.parent());
        drop(catalog);
        state.changed = true;
        drop(state);
        drop(freed);

        let moved = previous.and_then(|previous| present.difference_from(&previous));
        let moved = moved.unwrap_or(Moved { pages: present.pages, blocks: 0 });
        timer.finish(present.pages);
        Ok(Checkpoint { id, parent, moved })
    }

    pub fn rollback(self: &Arc<Self>, options: RollbackOptions<'_>) -> Result<Rollback> {
        let timer = self.services.metrics.start(Operation::Rollback);
        let mut state = self.lock_to_move()?;
        let find = |name| self.services.catalog.lock().snapshot(name, Some(self.id));
        let (named, target) = options.snapshot.map(find).transpose()?.unzip();
        let target = target.or_else(|| state.rollback_target.clone()).ok_or_else(|| {
            ErrorKind::WrongState
                .because("the sandbox has no snapshot to go back to; checkpoint it first")
        })?;
        self.services.load(&target)?.check()?;

        // From here on the sandbox is at the target, even if it cannot be given a VM there.
        let mut catalog = self.services.catalog.lock();
        let mut freed = None;
        let mut previous = None;
        if !options.aside {
            freed = named.and_then(|id| catalog.tree.stand(self.id, id));
            previous = state.rollback_target.replace(target.clone());
        }
        let snapshot = catalog.tree.position(self.id);
        let name = snapshot.and_then(|id| catalog.tree.get(id)?.name().map(String::from));
        drop(catalog);
        // What it has done since is abandoned, and must not stay in the store under what comes next.
        state.written = None;
        let moved = self.move_to(&mut state, &target);
        let moved =
            moved.map_err(|error| error.context("the sandbox is rolled back, but suspended"))?;
        drop(state);
        drop((freed, previous));
        timer.finish(moved.pages);
        Ok(Rollback { snapshot, name, moved })
    }

    /// Goes to another sandbox's state. Where it stands in the tree does not change.
    pub fn adopt(self: &Arc<Self>, target: &Arc<SnapshotHandle>) -> Result<Moved> {
        let timer = self.services.metrics.start(Operation::Rollback);
        let mut state = self.lock_to_move()?;
        self.services.load(target)?.check()?;
        state.written = None;
        let moved = self.move_to(&mut state, target);
        let moved = moved.map_err(|error| error.context("the fork is adopted, but suspended"))?;
        timer.finish(moved.pages);
        Ok(moved)
    }

    fn lock_to_move(&self) -> Result<StateGuard<'_>> {
        let state = self.state.lock();
        self.services.check_open()?;
        state.check_exists()?;
        state.machine.check_can_roll_back()?;
        // After the move, this report would name a state that the sandbox has left.
        self.report_loss()?;
        Ok(state)
    }

    /// Where a rollback would go by default.
    pub fn rollback_target(&self) -> Option<Arc<SnapshotHandle>> {
        self.state.lock().rollback_target.clone()
    }

    /// Makes the sandbox `target`: in place if it has a VM that can go there, else in a new one.
    /// If that cannot be had either, it is left suspended there, and the error says why.
    pub(super) fn move_to(
        self: &Arc<Self>,
        state: &mut State,
        target: &Arc<SnapshotHandle>,
    ) -> Result<Moved> {
        state.timeline += 1;
        state.before_atomic_call = None;
        self.gate.touch();
        let paused = state.vm().is_ok_and(|vm| vm.status().paused);
        if let Some(moved) = self.state.revert(state, target) {
            return Ok(moved);
        }
        let pages = self.wake_if_room(state, Wake { paused, ..Wake::default() })?;
        Ok(Moved { pages, blocks: 0 })
    }

    /// Takes the snapshot for `count` children, waiting at most `limit` for an atomic call. The first
    /// `is_to_run` at once, or not.
    pub fn fork_point(
        &self,
        count: usize,
        is_to_run: bool,
        limit: Option<Duration>,
        cancel: &CancelToken,
    ) -> Result<ForkPoint<'_>> {
        let pass =
            self.enter_gate(Claim { limit, ..Claim::new(Access::Shared, "a fork") }, cancel)?;
        let mut state = self.state.lock();
        state.machine.check_can_roll_back()?;
        self.services.catalog.lock().check_sandboxes_fit(count)?;
        let then = if is_to_run && self.services.run_slots.has_vacancy() {
            Then::Fork
        } else {
            Then::GoOn
        };
        let Present { handle, pages, .. } =
            self.with_locked_state(&mut state, |state| self.capture_then(state, then))?;
        Ok(ForkPoint { snapshot: handle, pages, _state: state, _pass: pass })
    }

    /// Gives a fork what it takes from its parent, unless it has its own.
    pub fn pass_settings_to(&self, mut child: Options) -> Options {
        child.env.get_or_insert_with(|| self.env.clone());
        child.cwd = child.cwd.or_else(|| self.cwd.clone());
        child.secrets = self.secrets().clone();
        child.ephemeral |= self.ephemeral;
        child.network.get_or_insert_with(|| self.network());
        child
    }

    pub fn verify(self: &Arc<Self>, cancel: &CancelToken) -> Result<Verification> {
        let _pass = self.enter_gate(Claim::new(Access::Shared, "a verify"), cancel)?;
        let mut state = self.wake(Wake::default(), cancel)?;
        self.try_in_vm(&mut state, |state| state.vm()?.verify())
    }

    /// Writes it to two files. With `since`, the memory file has only the pages that differ from that.
    pub fn save(
        &self,
        paths: Paths<'_>,
        since: Option<Memory>,
        cancel: &CancelToken,
    ) -> Result<()> {
        let pass = self.enter_gate(Claim::new(Access::Shared, "a save"), cancel)?;
        let present = self.with_state(|state| self.capture(state))?;
        drop(pass);
        let snapshot = self.services.load(&present.handle)?;
        if since.as_ref().is_some_and(|since| !since.shares_base(&snapshot.memory)) {
            return Err(ErrorKind::WrongState.because(
                "the sandbox has moved to another machine's snapshot since it was last saved; \
                 save all of it",
            ));
        }
        if snapshot.machine.image.is_some() && snapshot.drives.len() > 1 {
            return Err(ErrorKind::WrongState.because(
                "files cannot keep the disks of its volumes and mounts; export a checkpoint instead",
            ));
        }
        let endpoints = self.resources.endpoints.clone();
        snapshot.save(paths, since.as_ref(), endpoints, &self.services.digests)?;
        self.mark_saved(snapshot.memory.clone());
        Ok(())
    }

    /// Its memory when it was last saved to files, or loaded from them.
    pub fn last_saved(&self) -> Option<Memory> {
        self.state.lock().saved.clone()
    }

    pub fn mark_saved(&self, memory: Memory) {
        self.state.lock().saved = Some(memory);
    }

    /// Waits, for a few seconds at most, until the guest has finished what its kernel put off.
    /// Otherwise every copy of its next snapshot would do that work, and pay for those pages, again.
    pub fn settle(self: &Arc<Self>) -> Result<()> {
        const QUIET_PAGES: usize = 64;
        const INTERVAL: Duration = Duration::from_millis(100);
        let mut state = self.state.lock();
        let present = self.capture(&mut state)?;
        // A kernel's first restore starts threads and fills caches, which later ones find ready.
        self.move_to(&mut state, &present.handle)?;
        drop(state);
        for _ in 0..10 {
            std::thread::sleep(self.services.scaled(INTERVAL));
            if self.capture(&mut self.state.lock())?.pages < QUIET_PAGES {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn capture(&self, state: &mut State) -> Result<Present> {
        self.capture_then(state, Then::GoOn)
    }

    fn capture_then(&self, state: &mut State, then: Then) -> Result<Present> {
        if let Lifecycle::Suspended(handle) = state.lifecycle() {
            return Ok(Present { handle: handle.clone(), pages: 0, since: None });
        }
        let capture = Capture { room: self.services.budget.room(), then };
        let Captured { snapshot, since, pages } = state.vm()?.capture(capture)?;
        if since.is_none() {
            // So that a `touch` of a file under a booted machine does not cost its snapshots.
            self.learn_digests(&snapshot);
        }
        let handle = SnapshotHandle::new(snapshot);
        state.note_latest(&handle);
        Ok(Present { handle, pages, since })
    }

    fn learn_digests(&self, snapshot: &Snapshot) {
        for disk in snapshot.drives.iter().filter_map(Drive::overlay) {
            self.services.learn_digest(disk.base());
        }
    }
}

impl Present {
    fn difference_from(&self, other: &SnapshotHandle) -> Option<Moved> {
        let new = self.handle.resident()?;
        let old = other.resident()?;
        // The capture has counted the pages, unless an atomic call or a wake came between.
        if self.since == Some(old.id) {
            return Some(Moved { pages: self.pages, blocks: new.blocks_unlike(&old) });
        }
        new.difference(&old)
    }
}
