//! Serving one VM's page faults on lazy memory.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use userfaultfd::{Event, Uffd};

use super::{Paging, failed, new_uffd, watch};
use crate::format::WINDOW;
use crate::{Error, Memory, PAGE_SIZE};

/// Watches a VM's private mappings of a lazy base.
///
/// It must outlive them: once it is gone, touching a hole would fill the shared base with zeros.
pub struct Pager {
    uffd: Uffd,
    memory: Memory,
    /// The address at which each range of pages is mapped.
    regions: Vec<(usize, Range<u32>)>,
    quit: OwnedFd,
}

impl Pager {
    /// Starts to watch `regions`, if `memory` is lazy. Faults wait until [`Self::serve`] runs.
    pub fn new(memory: &Memory, regions: Vec<(usize, Range<u32>)>) -> Result<Option<Self>, Error> {
        if memory.lazy().is_none() {
            return Ok(None);
        }
        let uffd = new_uffd()?;
        for (start, pages) in &regions {
            watch(&uffd, std::ptr::without_provenance_mut(*start), pages.len() * PAGE_SIZE)?;
        }
        let quit =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| Error::Allocate(errno.into()))?;
        Ok(Some(Self { uffd, memory: memory.base_alone(), regions, quit }))
    }

    /// Serves faults, and between them prefetches the working set, until [`Self::stop`].
    ///
    /// If a page cannot be had, `fail` is called, and must see to it that the guest never runs
    /// again. Only then is the waiting thread let go, with zeros that no other VM can see.
    pub fn serve(&self, paging: &Paging, fail: impl Fn(&Error)) {
        let Some((lazy, mapping)) = self.memory.lazy() else { return };
        let mut ahead = lazy.working_set().into_iter();
        // SAFETY: `self.uffd` keeps it open.
        let uffd = unsafe { BorrowedFd::borrow_raw(self.uffd.as_raw_fd()) };
        loop {
            let mut sources =
                [PollFd::new(&uffd, PollFlags::IN), PollFd::new(&self.quit, PollFlags::IN)];
            let _ = poll(&mut sources, (ahead.len() > 0).then_some(&Timespec::default()));
            if !sources[1].revents().is_empty() {
                return;
            }
            match self.uffd.read_event() {
                Ok(Some(Event::Pagefault { addr, .. })) => self.resolve(addr.addr(), paging, &fail),
                Err(error) => fail(&failed(error)),
                // A window that cannot be read is reported if it is really needed.
                Ok(_)
                    if ahead
                        .next()
                        .is_some_and(|window| lazy.fill(mapping, window).unwrap_or(false)) =>
                {
                    paging.prefetched.fetch_add(WINDOW.into(), Ordering::Relaxed);
                }
                Ok(_) => {}
            }
        }
    }

    fn resolve(&self, address: usize, paging: &Paging, fail: impl Fn(&Error)) {
        let page = self
            .regions
            .iter()
            .find_map(|(start, pages)| pages.clone().nth(address.checked_sub(*start)? / PAGE_SIZE));
        let (Some(page), Some((lazy, mapping))) = (page, self.memory.lazy()) else { return };
        let address = std::ptr::without_provenance_mut(address / PAGE_SIZE * PAGE_SIZE);
        lazy.note_needed(page / WINDOW);
        // Two vCPUs can wait on one window: the second finds it filled, and is only woken.
        match lazy.fill(mapping, page / WINDOW) {
            Ok(filled) => drop(
                paging.faulted.fetch_add(u64::from(filled) * u64::from(WINDOW), Ordering::Relaxed),
            ),
            Err(error) => {
                fail(&error);
                // SAFETY: the page is in a private mapping, whose guest is finished.
                let _ = unsafe { self.uffd.zeropage(address, PAGE_SIZE, false) };
            }
        }
        let _ = self.uffd.wake(address, PAGE_SIZE);
    }

    /// Makes [`Self::serve`] return.
    pub fn stop(&self) {
        let _ = rustix::io::write(&self.quit, &1_u64.to_ne_bytes());
    }
}
