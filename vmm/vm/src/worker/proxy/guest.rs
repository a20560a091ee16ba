//! The commands for a worker that has a guest.

use std::sync::Arc;
use std::time::Duration;

use coppice_api::Result;
use coppice_devices::{BalloonReport, Counters, DeviceId};
use coppice_snapshot::Memory;

use super::Worker;
use super::still::StillWorker;
use crate::call::{Opening, Tell};
use crate::equipment::{Restore, Update};
use crate::guest::{Bus, Dispose, Guest, Still};
use crate::messages::Activity;
use crate::worker::protocol::{Target, ToGuest};
use crate::worker::remote::Remote;

impl Guest for Worker {
    fn pid(&self) -> Option<u32> {
        Some(self.pid)
    }

    fn bus(&self) -> Arc<dyn Bus> {
        self.remote.clone()
    }

    fn pause(&mut self, to_save: bool) -> Result<Box<dyn Still + '_>> {
        let mut turn = self.remote.turn()?;
        turn.tell(if to_save { &ToGuest::PauseAndSave } else { &ToGuest::Pause }, &[])?;
        Ok(Box::new(StillWorker::new(turn)))
    }

    fn revert(&mut self, since: &Memory, target: &Memory, restore: Restore<'_>) -> Result<usize> {
        let mut turn = self.remote.turn()?;
        turn.tell(&ToGuest::Revert, &[])?;
        let (base, own) = since.diff(target).into_iter().partition(|&page| target.is_base(page));
        turn.tell(&Target { own, base, restore }, &[])?;
        // This wait does not linger, so that the worker's copier can have this core.
        let pages: usize = turn.answer(Some(target))?;
        Ok(pages.min(self.remote.pages as usize))
    }

    fn set_paused(&mut self, paused: bool) -> Result<()> {
        self.remote.ask(&ToGuest::SetPaused(paused))
    }

    fn update(&mut self, update: Update) -> Result<()> {
        self.remote.ask(&ToGuest::Update(update))
    }

    fn measure(&mut self) -> Result<u64> {
        // One that is slow counts as it last did. The budget is not to wait for it.
        let _ = self.remote.ask_briefly::<()>(&ToGuest::Measure);
        Ok(self.remote.share.lock().bytes())
    }

    fn release_clean_pages(&mut self, _: &Memory) -> Result<()> {
        self.remote.ask_briefly(&ToGuest::ReleaseCleanPages)
    }

    fn retire(self: Box<Self>, dispose: Dispose) {
        let is_stuck = self.remote.attendant.get().is_some_and(|it| it.is_stalled());
        let counters =
            (!is_stuck).then(|| self.remote.ask_briefly(&ToGuest::Retire).ok()).flatten();
        if counters.is_none() {
            self.remote.lifeline.cut();
        }
        dispose(self, counters.unwrap_or_default());
    }
}

impl Bus for Remote {
    fn is_stalled(&self) -> bool {
        self.ask_briefly(&ToGuest::IsStalled).unwrap_or(true)
    }

    fn start_call(&self, opening: Opening) -> Result<()> {
        Self::tell(self, &ToGuest::StartCall(opening.into()))
    }

    fn tell(&self, tell: Tell) {
        // If this fails the worker is lost, and its calls have heard of that.
        let _ = Self::tell(self, &ToGuest::Tell(tell));
    }

    fn guest_time(&self) -> Option<Duration> {
        self.ask_briefly(&ToGuest::GuestTime).ok()
    }

    fn activity(&self) -> Result<Activity> {
        self.ask_briefly(&ToGuest::Activity)
    }

    fn balloon_report(&self) -> Result<BalloonReport> {
        self.ask(&ToGuest::BalloonReport)
    }

    fn console_input(&self, bytes: &[u8]) -> Result<usize> {
        self.ask(&ToGuest::ConsoleInput(bytes.into()))
    }

    fn take_counters(&self) -> Result<Vec<(DeviceId, Counters)>> {
        self.ask(&ToGuest::TakeCounters)
    }
}
