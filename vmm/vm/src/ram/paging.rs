//! The thread that serves a VM's page faults, when its memory is read as it is touched.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;

use coppice_api::{Result, host};
use coppice_confine::monitor::Role;
use coppice_snapshot::{Faults, Memory, Pager};

use super::Common;

/// Dropping it ends the thread, so the memory must be unmapped first.
pub struct Paging {
    pager: Arc<Pager>,
    thread: Option<JoinHandle<()>>,
}

impl Paging {
    /// Starts to serve `regions`, which map the lazy base of `memory`. `fail` hears why a
    /// page could not be had, and must keep the guest from running on.
    pub fn start(
        memory: &Memory,
        faults: Faults,
        regions: Vec<(usize, Range<u32>)>,
        common: Arc<Common>,
        fail: impl Fn(String) + Send + 'static,
    ) -> Result<Self> {
        let pager = Arc::new(Pager::new(memory, faults, regions)?);
        let theirs = pager.clone();
        let serve = move || {
            theirs.serve(&common.paging, |error| {
                fail(format!("its memory could not be read: {error}"))
            })
        };
        let thread = Role::Control.spawn("pager", serve).map_err(host("start a thread"))?;
        Ok(Self { pager, thread: Some(thread) })
    }
}

impl Drop for Paging {
    fn drop(&mut self) {
        self.pager.stop();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
