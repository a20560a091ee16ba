//! Serving one VM's page faults on lazy memory.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use userfaultfd::{Event, Uffd};

use super::{Paging, failed, new_uffd, watch};
use crate::format::WINDOW;
use crate::linger::linger;
use crate::{Error, Memory, PAGE_SIZE, PageNumber};

/// The time limit of a poll that does not wait.
const AT_ONCE: Option<&Timespec> = Some(&Timespec { tv_sec: 0, tv_nsec: 0 });

/// The page faults of the process that made this. It can be passed to another.
pub struct Faults(Uffd);

impl Faults {
    /// It hears of none yet.
    pub fn new() -> Result<Self, Error> {
        new_uffd().map(Self)
    }

    /// Hears of every touched hole in these ranges of pages, each mapped at its address.
    pub fn watch(&self, regions: &[(usize, Range<u32>)]) -> Result<(), Error> {
        regions.iter().try_for_each(|(start, pages)| {
            watch(&self.0, std::ptr::without_provenance_mut(*start), pages.len() * PAGE_SIZE)
        })
    }
}

impl AsFd for Faults {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}

impl From<OwnedFd> for Faults {
    fn from(fd: OwnedFd) -> Self {
        // SAFETY: the descriptor has no other owner.
        Self(unsafe { Uffd::from_raw_fd(fd.into_raw_fd()) })
    }
}

/// Watches a VM's private mappings of a lazy base.
///
/// It must outlive them: once it is gone, touching a hole would fill the shared base with zeros.
pub struct Pager {
    faults: Faults,
    memory: Memory,
    /// The address at which each range of pages is mapped.
    regions: Vec<(usize, Range<u32>)>,
    quit: OwnedFd,
}

impl Pager {
    /// For `faults` in `regions`, which map the lazy base of `memory`. They wait for [`Self::serve`].
    pub fn new(
        memory: &Memory,
        faults: Faults,
        regions: Vec<(usize, Range<u32>)>,
    ) -> Result<Self, Error> {
        let quit =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| Error::Allocate(errno.into()))?;
        Ok(Self { faults, memory: memory.base_alone(), regions, quit })
    }

    /// Serves faults, and between them prefetches the working set, until [`Self::stop`].
    ///
    /// If a page cannot be had, `fail` is called, and must see to it that the guest never runs
    /// again. Only then is the waiting thread let go, with zeros that no other VM can see.
    pub fn serve(&self, paging: &Paging, fail: impl Fn(&Error)) {
        let Some((lazy, mapping)) = self.memory.lazy() else { return };
        let mut ahead = lazy.working_set().into_iter();
        loop {
            let mut sources =
                [PollFd::new(&self.faults, PollFlags::IN), PollFd::new(&self.quit, PollFlags::IN)];
            if ahead.len() > 0 {
                let _ = poll(&mut sources, AT_ONCE);
            } else if linger(|| poll(&mut sources, AT_ONCE).ok().filter(|&n| n > 0)).is_none() {
                // Faults come in bursts, and this one is over.
                let _ = poll(&mut sources, None);
            }
            if !sources[1].revents().is_empty() {
                return;
            }
            match self.faults.0.read_event() {
                Ok(Some(Event::Pagefault { addr, .. })) => self.resolve(addr.addr(), paging, &fail),
                Err(error) => fail(&failed(error)),
                Ok(_) => match ahead.next().map(|window| lazy.fill(mapping, window)) {
                    Some(Ok(true)) => {
                        paging.prefetched.fetch_add(WINDOW.into(), Ordering::Relaxed);
                    }
                    // Faults would wait behind each of the rest.
                    Some(Err(Error::NotFetched { .. })) => ahead = Vec::new().into_iter(),
                    // A window that cannot be read is reported if it is really needed.
                    Some(_) | None => {}
                },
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
        let wake = || drop(self.faults.0.wake(address, PAGE_SIZE));
        let fill = || loop {
            match lazy.fill_around(mapping, PageNumber(page), wake) {
                Err(Error::NotFetched { .. }) if !self.is_stopped() => {}
                done => break done,
            }
        };
        match lazy.waiters.as_ref().map_or_else(fill, |waiters| waiters.count_during(fill)) {
            Ok(true) => drop(paging.faulted.fetch_add(WINDOW.into(), Ordering::Relaxed)),
            // Two vCPUs can wait on one window: the second finds it filled, and is only woken.
            Ok(false) => wake(),
            Err(error) => {
                fail(&error);
                // SAFETY: the page is in a private mapping, whose guest is finished.
                let _ = unsafe { self.faults.0.zeropage(address, PAGE_SIZE, false) };
                wake();
            }
        }
    }

    fn is_stopped(&self) -> bool {
        poll(&mut [PollFd::new(&self.quit, PollFlags::IN)], AT_ONCE) == Ok(1)
    }

    /// Makes [`Self::serve`] return.
    pub fn stop(&self) {
        let _ = rustix::io::write(&self.quit, &1_u64.to_ne_bytes());
    }
}
