//! The thread that serves a VM's page faults, when its memory is read as it is touched.

use std::sync::Arc;
use std::thread::JoinHandle;

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;
use coppice_snapshot::{Memory, Pager};

use super::Common;
use super::slot::Slots;

/// Dropping it ends the thread, so the memory must be unmapped first.
pub struct Paging {
    pager: Arc<Pager>,
    thread: Option<JoinHandle<()>>,
}

impl Paging {
    /// Starts to serve `slots`, which map the base of `memory`, if that is lazy. `fail` hears why a
    /// page could not be had, and must keep the guest from running on.
    pub fn start(
        memory: &Memory,
        slots: &Slots,
        common: Arc<Common>,
        fail: impl Fn(String) + Send + 'static,
    ) -> Result<Option<Self>> {
        let regions = slots.iter().map(|slot| (slot.region.as_ptr().addr(), slot.pages.clone()));
        let Some(pager) = Pager::new(memory, regions.collect())?.map(Arc::new) else {
            return Ok(None);
        };
        let theirs = pager.clone();
        let serve = move || {
            theirs.serve(&common.paging, |error| {
                fail(format!("its memory could not be read: {error}"))
            })
        };
        let thread = Role::Control.spawn("pager", serve).map_err(host("start a thread"))?;
        Ok(Some(Self { pager, thread: Some(thread) }))
    }
}

impl Drop for Paging {
    fn drop(&mut self) {
        self.pager.stop();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
