//! The loop that serves the monitor.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use coppice_protocol::{Begin, Exec, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};

use crate::call::{Call, Source};
use crate::cgroup::Cgroups;
use crate::channel::{Channel, Key};
use crate::clock::Clock;
use crate::entropy::Entropy;
use crate::identity::Identity;
use crate::{complain, sys};

enum Event {
    Requests,
    ChildEnded,
    /// For the call at this index.
    Call(usize, Source),
}

pub struct Server {
    channel: Channel,
    child_signals: OwnedFd,
    null: File,
    cgroups: Cgroups,
    entropy: Entropy,
    clock: Clock,
    identity: Identity,
    /// The epoch last begun, or why no call may start.
    epoch: Result<u64>,
    /// Oldest first.
    calls: Vec<Call>,
}

impl Server {
    pub fn connect() -> Result<Self> {
        Ok(Self {
            child_signals: sys::child_signals().context("cannot watch for children")?,
            null: File::open("/dev/null").context("cannot open /dev/null")?,
            cgroups: Cgroups::set_up().context("cannot set up cgroups")?,
            entropy: Entropy::open()?,
            clock: Clock::default(),
            identity: Identity::mount(),
            epoch: Err(anyhow!("the host has begun no epoch")),
            calls: Vec::new(),
            channel: Channel::connect().context("cannot reach the host over vsock")?,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        loop {
            self.channel.flush()?;
            // Each source gets one turn a round, so a chatty call starves no other.
            for event in self.wait()? {
                match event {
                    Event::Requests => self.serve()?,
                    Event::ChildEnded => self.reap(),
                    Event::Call(index, source) => {
                        self.calls[index].ready(source, &mut self.channel)
                    }
                }
            }
            self.calls.retain_mut(|call| {
                call.advance(&mut self.channel);
                !call.is_gone()
            });
        }
    }

    /// Sleeps until there is something to do. Only a call's time limit sets a timer.
    fn wait(&self) -> Result<Vec<Event>> {
        let mut events = vec![Event::Requests, Event::ChildEnded];
        let mut fds =
            vec![self.channel.interest(), PollFd::new(&self.child_signals, PollFlags::IN)];
        for (index, call) in self.calls.iter().enumerate() {
            for (source, fd, flags) in call.interests(self.channel.takes_output()) {
                events.push(Event::Call(index, source));
                fds.push(PollFd::from_borrowed_fd(fd, flags));
            }
        }
        let deadline = self.calls.iter().filter_map(Call::deadline).min();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR | Errno::NOMEM) => {}
            Err(error) => return Err(error).context("cannot poll"),
        }
        let ready = events.into_iter().zip(fds).filter(|(_, fd)| !fd.revents().is_empty());
        Ok(ready.map(|(event, _)| event).collect())
    }

    fn serve(&mut self) -> Result<()> {
        let mut requests = self.channel.receive()?.into_iter().peekable();
        while let Some((key, request)) = requests.next() {
            // From the newest, in case another monitor process once used the same key.
            let call = self.calls.iter_mut().rfind(|call| call.key == key);
            match (request, call) {
                (Request::Begin(_), _)
                    if matches!(requests.peek(), Some((_, Request::Begin(_)))) => {}
                (Request::Begin(begin), _) => self.epoch = self.begin(begin).map(|()| key.epoch),
                (Request::Exec(exec), _) => match self.start(key, &exec) {
                    Ok(call) => self.calls.push(call),
                    Err(error) => self.channel.send(key, Reply::Failed(format!("{error:#}"))),
                },
                (Request::Ping, _) => {
                    self.channel.send(key, Reply::Pong { busy: self.cgroups.populated() });
                }
                (Request::Stdin(bytes), Some(call)) => call.feed(&bytes, &mut self.channel),
                (Request::CloseStdin, Some(call)) => call.close_stdin(),
                (Request::Kill, Some(call)) => call.kill(),
                // The call ended while this was on its way.
                (Request::Stdin(_) | Request::CloseStdin | Request::Kill, None) => {}
            }
        }
        Ok(())
    }

    fn begin(&mut self, begin: Begin) -> Result<()> {
        // The clock goes first, since its reading only gets older.
        let fresh = self.clock.set(begin.now_ns).and(self.entropy.reseed(begin.seed));
        if let Err(error) = self.identity.assume(begin.hostname, begin.machine_id) {
            complain(format_args!("{error:#}"));
        }
        self.calls.iter_mut().for_each(Call::abandon);
        fresh
    }

    fn start(&mut self, key: Key, exec: &Exec) -> Result<Call> {
        let epoch = *self.epoch.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        ensure!(key.epoch == epoch, "the call is from epoch {}, and this is {epoch}", key.epoch);
        self.clock.correct(exec.now_ns)?;
        Call::start(key, exec, &mut self.cgroups, self.null.as_fd())
    }

    fn reap(&mut self) {
        // Signals merge, so this one says only that there is at least one child to collect.
        let _ =
            rustix::io::read(&self.child_signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.calls.iter_mut().for_each(|call| call.reaped(pid, status));
        }
    }
}
