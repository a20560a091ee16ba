//! A worker's end of the control socket and of the window.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use coppice_api::{Fault, Result, host};
use coppice_snapshot::linger::note_busy_host;
use coppice_snapshot::{Page, PageNumber, prefetch};
use serde::{Deserialize, Serialize};

use crate::instance::DeviceBus;
use crate::ram::{self, GuestRam};
use crate::worker::protocol::{Answer, Command, Report};
use crate::worker::window::Window;
use crate::worker::wire::Wire;

/// Nothing here has a time limit. A monitor that gives up kills the worker.
pub struct Control {
    pub wire: Wire,
    pub window: Window,
    pub common: Arc<ram::Common>,
    /// Once it has a guest.
    pub bus: Option<Arc<DeviceBus>>,
}

pub fn receive_command<'a, T: Deserialize<'a>>(wire: &'a mut Wire) -> io::Result<T> {
    let Command { is_host_busy, body } = wire.receive()?;
    if is_host_busy {
        note_busy_host();
    }
    Ok(body)
}

impl Control {
    pub fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> io::Result<T> {
        receive_command(&mut self.wire)
    }

    /// The base that came with a command, unless the VM `is_prefaulted` on that.
    pub fn take_base(&mut self, is_prefaulted: bool) -> Result<Option<File>> {
        let base = (!is_prefaulted).then(|| self.wire.take_file());
        base.transpose().map_err(host("take the guest's base"))
    }

    pub fn answer<T: Serialize>(&self, result: Result<T>) -> io::Result<()> {
        self.answer_with_files(result, &[])
    }

    pub fn answer_with_files<T: Serialize>(
        &self,
        result: Result<T>,
        files: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let report = Report {
            condition: self.bus.as_ref().map(|bus| bus.condition()).unwrap_or_default(),
            private_bytes: self.common.private_bytes.load(Relaxed),
            phases: self.common.phases.take(),
        };
        self.wire.send(&Answer::Done(report, result.map_err(|error| Fault::from(&error))), files)
    }

    pub fn send_pages(&mut self, pages: &[PageNumber], ram: &GuestRam) -> io::Result<()> {
        self.window.send(pages.len(), &mut || true, |range, batch| {
            let pages = pages[range].iter().map(|&page| ram.page(page));
            pages.clone().for_each(|page| prefetch(page.as_ptr()));
            batch.iter_mut().zip(pages).for_each(|(to, from)| to.copy_from_slice(from));
            Ok(())
        })
    }

    /// Receives ascending pages of new RAM.
    pub fn fill_pages(&mut self, pages: &[PageNumber], ram: &mut GuestRam) -> Result<()> {
        let mut pages: Vec<_> = ram.pages_to_fill(pages).collect();
        let received = self.window.receive(pages.len(), &mut || true, |range, batch| {
            let pages = &mut pages[range];
            pages.iter().for_each(|page| prefetch(page.as_ptr()));
            pages.iter_mut().zip(batch).for_each(|(to, from)| to.copy_from_slice(from));
        });
        received.map_err(host("receive pages"))
    }

    pub fn receive_pages(&mut self, count: usize, mut take: impl FnMut(&[Page])) -> io::Result<()> {
        self.window.receive(count, &mut || true, |_, batch| take(batch))
    }
}
