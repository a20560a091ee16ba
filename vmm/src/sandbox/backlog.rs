//! What a sandbox has done that the store does not have yet.
//!
//! Whenever a sandbox may be ahead of its record, that record is marked as stale in the store. The
//! mark is durable before a change begins, so after any crash the sandbox knows whether it has lost one.

use std::time::{Duration, Instant};

use coppice_api::Result;

use super::SandboxInner;

#[derive(Default)]
pub(super) struct Backlog {
    changes_under_way: usize,
    /// When the oldest change ended that no write has taken up.
    waiting_since: Option<Instant>,
    /// The same for those in the write that is under way.
    writing_since: Option<Instant>,
    may_have_record: bool,
    is_marked: bool,
}

/// An operation that may change the sandbox.
#[must_use]
pub(crate) struct Change<'a>(&'a SandboxInner);

impl Backlog {
    /// Of a sandbox that has come from the store.
    pub fn recovered(is_stale: bool) -> Self {
        Self { may_have_record: true, is_marked: is_stale, ..Self::default() }
    }

    fn is_empty(&self) -> bool {
        self.changes_under_way == 0 && self.waiting_since.or(self.writing_since).is_none()
    }
}

impl SandboxInner {
    /// Fails, once, if a crash has cost it anything.
    pub fn report_loss(&self) -> Result<()> {
        // A worker can end between operations.
        drop(self.state.try_lock());
        let Some(loss) = self.state.loss.lock().take() else { return Ok(()) };
        let mut backlog = self.backlog.lock();
        if backlog.is_empty() {
            self.unmark(&mut backlog);
        }
        Err(loss.into())
    }

    /// Comes before an operation has any effect. The sandbox is written some time after that ends.
    pub fn begin_change(&self) -> Result<Change<'_>> {
        let mut backlog = self.backlog.lock();
        if backlog.may_have_record {
            self.mark(&mut backlog)?;
        }
        backlog.changes_under_way += 1;
        Ok(Change(self))
    }

    /// The guest has answered within a change that may never end, such as a connection to a port.
    pub fn note_answer(&self) {
        self.note_unwritten(&mut self.backlog.lock());
    }

    /// How long its oldest change has gone unwritten.
    pub fn backlog_age(&self) -> Duration {
        let backlog = self.backlog.lock();
        backlog
            .writing_since
            .or(backlog.waiting_since)
            .map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Comes under the state's lock, before the state is read. A write `is_last` if no change can follow.
    pub(super) fn begin_write(&self, is_last: bool) -> Result<()> {
        let mut backlog = self.backlog.lock();
        if (backlog.changes_under_way > 0 && !is_last) || self.state.loss.lock().is_some() {
            self.mark(&mut backlog)?;
        }
        backlog.may_have_record = true;
        let waiting_since = backlog.waiting_since.take();
        backlog.writing_since = backlog.writing_since.or(waiting_since);
        Ok(())
    }

    /// Its record is durable.
    pub fn finish_write(&self, is_last: bool) {
        let mut backlog = self.backlog.lock();
        backlog.writing_since = None;
        if (is_last || backlog.is_empty()) && self.state.loss.lock().is_none() {
            self.unmark(&mut backlog);
        }
    }

    /// Its record could not be written. Calls go on meanwhile, since nothing is gained by waiting.
    pub fn postpone_write(&self) {
        let mut backlog = self.backlog.lock();
        backlog.writing_since = None;
        backlog.waiting_since = Some(Instant::now());
        self.services.catalog.lock().note_change(self.id);
    }

    /// It could not be captured just now. What it has not written is as old as it was.
    pub fn retry_write(&self) {
        let mut backlog = self.backlog.lock();
        backlog.waiting_since = backlog.writing_since.take().or(backlog.waiting_since);
        self.services.catalog.lock().note_change(self.id);
    }

    fn note_unwritten(&self, backlog: &mut Backlog) {
        if self.services.store.is_some() {
            backlog.waiting_since.get_or_insert_with(Instant::now);
            self.services.catalog.lock().note_change(self.id);
        }
    }

    fn mark(&self, backlog: &mut Backlog) -> Result<()> {
        if let Some(store) = &self.services.store
            && !backlog.is_marked
        {
            // So that the mark goes again, even if no change comes of this.
            self.services.catalog.lock().note_change(self.id);
            store.mark_stale(self.id)?;
            backlog.is_marked = true;
        }
        Ok(())
    }

    fn unmark(&self, backlog: &mut Backlog) {
        if let Some(store) = &self.services.store
            && std::mem::take(&mut backlog.is_marked)
            && let Err(error) = store.unmark_stale(self.id)
        {
            tracing::warn!("{} may report a loss that it has not had: {error}", self.id);
        }
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let Self(sandbox) = self;
        let mut backlog = sandbox.backlog.lock();
        backlog.changes_under_way -= 1;
        sandbox.note_unwritten(&mut backlog);
    }
}
