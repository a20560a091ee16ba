//! The monitor's conversation with one worker. No wait for it is endless: one that breaks the
//! protocol, or says nothing for too long, is killed.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use coppice_api::{Error, ErrorKind, Result};
use coppice_snapshot::linger::is_host_busy;
use coppice_snapshot::{Memory, PAGE_SIZE, Page, PageNumber, prefetch};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::process::Lifeline;
use super::protocol::{Answer, Command, Report};
use super::window::Window;
use super::wire::{self, Wire};
use crate::attendant::{Attendant, End};
use crate::call::CallEnd;
use crate::instance::PAUSE_LIMIT;
use crate::ram::{self, Share};

/// What a worker counts against the memory budget besides its guest's pages: its own memory, and
/// the kernel's for its threads and its VM.
pub const WORKER_BYTES: u64 = 2 << 20;
/// How often a wait on the control socket looks at the time.
pub const TICK: Duration = Duration::from_millis(50);
/// A worker gives up on a pause by itself, so one that takes this much longer hangs.
const HANG_MARGIN: Duration = Duration::from_secs(10);
/// How long a question that needs no pause may take, before the time scale.
const BRIEF: Duration = Duration::from_secs(1);

pub struct Remote {
    control: Mutex<Control>,
    pub lifeline: Lifeline,
    /// Why it was lost.
    loss: Mutex<Option<String>>,
    /// It has one from when it is given a guest.
    pub attendant: OnceLock<Arc<Attendant>>,
    pub share: Mutex<Share>,
    pub common: Arc<ram::Common>,
    /// The size of its guest's RAM.
    pub pages: u32,
    time_scale: u32,
}

pub struct Control {
    pub wire: Wire,
    pub window: Window,
    /// Nobody waits for its next answer any more.
    owes_answer: bool,
    /// How long it has been waited for since it last answered.
    silence: Duration,
}

/// The right to talk to it.
pub struct Turn<'a> {
    remote: &'a Remote,
    pub control: MutexGuard<'a, Control>,
}

impl Remote {
    pub fn new(
        wire: Wire,
        window: Window,
        lifeline: Lifeline,
        common: Arc<ram::Common>,
        pages: u32,
        time_scale: u32,
    ) -> Self {
        let control = Control { wire, window, owes_answer: false, silence: Duration::ZERO };
        Self {
            control: Mutex::new(control),
            lifeline,
            loss: Mutex::default(),
            attendant: OnceLock::new(),
            share: Mutex::new(Share::of(common.private_bytes.clone())),
            common,
            pages,
            time_scale,
        }
    }

    pub fn turn(&self) -> Result<Turn<'_>> {
        let mut turn = Turn { remote: self, control: self.control.lock() };
        if turn.control.owes_answer {
            turn.skip_answer(Duration::MAX).map_err(|error| self.lose(&error))?;
        }
        Ok(turn)
    }

    pub fn ask<T: DeserializeOwned>(&self, command: &impl Serialize) -> Result<T> {
        self.turn()?.ask(command, &[])
    }

    /// The same, but it gives up soon, and that does no harm.
    pub fn ask_briefly<T: DeserializeOwned>(&self, command: &impl Serialize) -> Result<T> {
        let brief = BRIEF.saturating_mul(self.time_scale);
        let busy = || ErrorKind::Host.because("its worker is slow to answer");
        let failed = |turn: &Turn<'_>, error: io::Error| match error.kind() {
            io::ErrorKind::TimedOut if turn.control.silence <= self.hang_limit() => busy(),
            _ => self.lose(&error),
        };
        let control = self.control.try_lock_for(brief).ok_or_else(busy)?;
        let mut turn = Turn { remote: self, control };
        if turn.control.owes_answer {
            turn.skip_answer(Duration::ZERO).map_err(|error| failed(&turn, error))?;
        }
        turn.tell(command, &[])?;
        turn.control.owes_answer = true;
        let answer = turn.next(brief).map_err(|error| failed(&turn, error))?;
        turn.conclude(answer)
    }

    /// Sends a command that has no answer.
    pub fn tell(&self, command: &impl Serialize) -> Result<()> {
        Turn { remote: self, control: self.control.lock() }.tell(command, &[])
    }

    /// Kills it, and tells its calls why. The first cause stands, since the kill gives the threads
    /// that listen to it another.
    pub fn lose(&self, cause: &io::Error) -> Error {
        let reason = self.loss.lock().get_or_insert_with(|| self.kill_for(cause)).clone();
        let Some(attendant) = self.attendant.get() else { return ErrorKind::Host.because(reason) };
        attendant.finish(End::Lost(reason.clone()), &CallEnd::GuestFailed(reason.clone()));
        // It may have been killed, for a better reason.
        attendant.check_attended().err().unwrap_or_else(|| ErrorKind::Host.because(reason))
    }

    /// Returns the reason, with its last words.
    fn kill_for(&self, cause: &io::Error) -> String {
        let what = match cause.kind() {
            io::ErrorKind::TimedOut => format!("stopped answering for {:?}", self.hang_limit()),
            io::ErrorKind::InvalidData => format!("broke its protocol: {cause}"),
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::BrokenPipe
            | io::ErrorKind::ConnectionReset => "ended".into(),
            _ => format!("cannot be reached: {cause}"),
        };
        match self.lifeline.cut().as_str() {
            "" => format!("its worker process {what}"),
            words => format!("its worker process {what}, saying {words:?}"),
        }
    }

    /// Kills it, since its guest cannot go on.
    pub fn stop(&self, reason: String) {
        if let Some(attendant) = self.attendant.get() {
            attendant.finish(End::Stopped(reason.clone()), &CallEnd::GuestFailed(reason));
        }
        self.lifeline.cut();
    }

    /// Fails unless these are ascending pages of its guest.
    pub fn check_pages(&self, pages: &[PageNumber]) -> Result<()> {
        if pages.is_sorted_by(|a, b| a < b) && pages.last().is_none_or(|last| last.0 < self.pages) {
            return Ok(());
        }
        Err(self.broke("it lists pages that its guest does not have"))
    }

    fn broke(&self, how: &str) -> Error {
        self.lose(&io::Error::new(io::ErrorKind::InvalidData, how))
    }

    fn hang_limit(&self) -> Duration {
        (PAUSE_LIMIT + HANG_MARGIN).saturating_mul(self.time_scale)
    }

    /// Waits for at most `limit`, and until it hangs. Time that passes while we ourselves do not
    /// run, or keep it waiting for a disk, is not held against it.
    fn patience<'a>(&'a self, silence: &'a mut Duration, limit: Duration) -> impl FnMut() -> bool {
        let began = Instant::now();
        let mut last = began;
        move || {
            let waited = std::mem::replace(&mut last, Instant::now()).elapsed();
            if !self.attendant.get().is_some_and(|attendant| attendant.is_stalled()) {
                *silence += waited.min(2 * TICK);
            }
            *silence <= self.hang_limit() && began.elapsed() < limit
        }
    }

    fn take_report(&self, Report { condition, private_bytes, phases }: Report) {
        let most = u64::from(self.pages) * PAGE_SIZE as u64;
        self.share.lock().set(WORKER_BYTES + private_bytes.min(most));
        self.common.phases.add(phases);
        if let Some(attendant) = self.attendant.get() {
            attendant.update(condition);
        }
    }
}

impl Turn<'_> {
    pub fn remote(&self) -> &Remote {
        self.remote
    }

    pub fn tell(&mut self, command: &impl Serialize, files: &[BorrowedFd<'_>]) -> Result<()> {
        let Control { wire, silence, .. } = &mut *self.control;
        let patience = &mut self.remote.patience(silence, Duration::MAX);
        let command = Command { is_host_busy: is_host_busy(), body: command };
        wire::send(wire.as_fd(), &command, files, patience)
            .map_err(|error| self.remote.lose(&error))
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        command: &impl Serialize,
        files: &[BorrowedFd<'_>],
    ) -> Result<T> {
        self.tell(command, files)?;
        self.answer(None)
    }

    /// Waits for an answer. Before that the worker may want pages of `memory`, once.
    pub fn answer<T: DeserializeOwned>(&mut self, memory: Option<&Memory>) -> Result<T> {
        let answer = self.next(Duration::MAX).map_err(|error| self.remote.lose(&error))?;
        if let (Answer::Wants(pages), Some(memory)) = (&answer, memory) {
            self.remote.check_pages(pages)?;
            self.give_pages(pages, memory)?;
            return self.answer(None);
        }
        self.conclude(answer)
    }

    /// Sends pages through the window, until the worker fails and so wants no more.
    pub fn give_pages(&mut self, pages: &[PageNumber], memory: &Memory) -> Result<()> {
        let Control { wire, window, silence, .. } = &mut *self.control;
        let mut is_patient = self.remote.patience(silence, Duration::MAX);
        let fill = |range: Range<usize>, batch: &mut [Page]| {
            let pages = pages[range].iter().map(|&page| memory.page(page));
            let pages = pages.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
            pages.iter().for_each(|page| prefetch(page.as_ptr()));
            batch.iter_mut().zip(pages).for_each(|(to, from)| to.copy_from_slice(from));
            Ok(())
        };
        let sent = window.send(pages.len(), &mut || !wire.has_spoken() && is_patient(), fill);
        match sent.map_err(io::Error::downcast::<coppice_snapshot::Error>) {
            Err(Ok(unreadable)) => {
                self.remote.stop(format!("its memory could not be read: {unreadable}"));
                Err(unreadable.into())
            }
            Err(Err(timeout)) if !wire.has_spoken() => Err(self.remote.lose(&timeout)),
            _ => Ok(()),
        }
    }

    /// Receives pages through the window.
    pub fn take_pages(
        &mut self,
        pages: &[PageNumber],
        mut take: impl FnMut(&[PageNumber], &[Page]),
    ) -> Result<()> {
        let Control { wire, window, silence, .. } = &mut *self.control;
        let mut is_patient = self.remote.patience(silence, Duration::MAX);
        let patience = &mut || !wire.has_spoken() && is_patient();
        let received = window.receive(pages.len(), patience, |at, batch| take(&pages[at], batch));
        received.map_err(|timeout| match wire.has_spoken() {
            true => self.remote.lose(&io::ErrorKind::UnexpectedEof.into()),
            false => self.remote.lose(&timeout),
        })
    }

    fn next<T: DeserializeOwned>(&mut self, limit: Duration) -> io::Result<T> {
        let Control { wire, silence, owes_answer, .. } = &mut *self.control;
        let answer = wire.receive_with(&mut self.remote.patience(silence, limit))?;
        *silence = Duration::ZERO;
        *owes_answer = false;
        Ok(answer)
    }

    /// Takes an answer without decoding any of it.
    fn skip_answer(&mut self, limit: Duration) -> io::Result<()> {
        self.next(limit)
    }

    fn conclude<T>(&self, answer: Answer<T>) -> Result<T> {
        let Answer::Done(report, result) = answer else {
            return Err(self.remote.broke("it wants pages out of turn"));
        };
        self.remote.take_report(report);
        Ok(result?)
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::SocketType;

    use super::*;

    #[test]
    fn the_end_that_a_kill_brings_about_does_not_hide_its_cause_or_the_last_words() {
        let window = Window::map(&Window::file().unwrap()).unwrap();
        let (control, _their_control) = wire::pair(SocketType::STREAM).unwrap();
        let (lifeline, their_lifeline) = Lifeline::new().unwrap();
        let common = ram::Common::new(false).unwrap();
        let remote = Remote::new(Wire::new(control), window, lifeline, common, 1, 1);
        rustix::io::write(&their_lifeline, b"stuck").unwrap();

        let limit = remote.hang_limit();
        let reason =
            format!("its worker process stopped answering for {limit:?}, saying \"stuck\"");
        for cause in [io::ErrorKind::TimedOut, io::ErrorKind::UnexpectedEof] {
            assert_eq!(remote.lose(&cause.into()).to_string(), reason);
        }
    }
}
