//! Capturing a worker's guest. Its dirty pages come through the window, and are compared and stored
//! here, where the worker cannot change them afterwards.

use coppice_api::Result;
use coppice_machine::arch::KvmState;
use coppice_snapshot::{Memory, Page, PageNumber};

use crate::guest::Still;
use crate::ram::{CaptureJob, Phase, Shelf, Stored};
use crate::worker::protocol::ToPaused;
use crate::worker::remote::Turn;

/// So that no list of pages makes a worker's heap grow.
const PAGES_PER_MESSAGE: usize = 4096;

pub struct StillWorker<'a> {
    turn: Turn<'a>,
    /// The pages that are on their way.
    dirty: Vec<PageNumber>,
    /// The pages that had changed, once they are stored.
    captured: Option<Vec<PageNumber>>,
    stay_paused: bool,
}

impl<'a> StillWorker<'a> {
    /// For a worker that has been told to pause.
    pub fn new(turn: Turn<'a>) -> Self {
        Self { turn, dirty: Vec::new(), captured: None, stay_paused: false }
    }
}

impl Still for StillWorker<'_> {
    fn save(&mut self) -> Result<(KvmState, coppice_devices::State)> {
        let (kvm, devices, dirty): (_, _, Vec<_>) = self.turn.answer(None)?;
        self.turn.remote().check_pages(&dirty)?;
        self.dirty = dirty;
        Ok((kvm, devices))
    }

    fn store_dirty<'a>(&mut self, since: &'a Memory, room: u64) -> Result<Stored<'a>> {
        let common = self.turn.remote().common.clone();
        let mut timer = common.phases.start();
        let dirty = std::mem::take(&mut self.dirty);
        let shelf = Shelf::new(since.pool(), room);
        let mut stored = Vec::new();
        let mut readable = Ok(());
        self.turn.take_pages(&dirty, |pages, contents| {
            let job = |(&n, page)| Ok(CaptureJob::new(page, since.page(n)?));
            match pages.iter().zip(contents).map(job).collect::<Result<Vec<_>>>() {
                Ok(mut jobs) => {
                    shelf.store(&mut jobs);
                    stored.extend(
                        pages.iter().zip(jobs).filter_map(|(&n, it)| Some((n, it.stored?))),
                    );
                }
                Err(error) => readable = Err(error),
            }
        })?;
        readable.and(shelf.check(dirty.len()))?;
        // The pager may have had to give it zeros.
        self.turn
            .remote()
            .attendant
            .get()
            .map_or(Ok(()), |attendant| attendant.check_attended())?;
        timer.end(Phase::Copy);
        self.captured = Some(stored.iter().map(|(page, _)| *page).collect());
        Ok(stored)
    }

    fn stay_paused(&mut self) {
        self.stay_paused = true;
    }

    fn dirty(&mut self) -> Result<Vec<PageNumber>> {
        let dirty: Vec<_> = self.turn.ask(&ToPaused::Dirty, &[])?;
        self.turn.remote().check_pages(&dirty).map(|()| dirty)
    }

    fn read(
        &mut self,
        pages: Vec<PageNumber>,
        visit: &mut dyn FnMut(PageNumber, &Page),
    ) -> Result<()> {
        for pages in pages.chunks(PAGES_PER_MESSAGE) {
            self.turn.ask::<()>(&ToPaused::Send(pages.into()), &[])?;
            self.turn.take_pages(pages, |pages, contents| {
                pages.iter().zip(contents).for_each(|(&page, contents)| visit(page, contents));
            })?;
        }
        Ok(())
    }
}

impl Drop for StillWorker<'_> {
    fn drop(&mut self) {
        let captured = self.captured.take();
        // If either fails the worker is lost, which its sandbox finds out next.
        let _ = self.turn.take_pages(&self.dirty, |_, _| ());
        let _ = self.turn.tell(&ToPaused::Release { captured, stay_paused: self.stay_paused }, &[]);
    }
}
