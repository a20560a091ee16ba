//! The loop that serves the monitor.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use coppice_protocol::{Begin, Reply, Request, Setting, Start, Task, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};

use crate::call::{Call, Source};
use crate::channel::{Channel, Key};
use crate::clock::Clock;
use crate::entropy::Entropy;
use crate::identity::Identity;
use crate::page_cache::PageCache;
use crate::tasks::Tasks;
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
    tasks: Tasks,
    entropy: Entropy,
    clock: Clock,
    identity: Identity,
    page_cache: Option<PageCache>,
    /// The epoch last begun, or why no call may start.
    epoch: Result<u64>,
}

impl Server {
    pub fn connect() -> Result<Self> {
        Ok(Self {
            child_signals: sys::child_signals().context("cannot watch for children")?,
            tasks: Tasks::set_up()?,
            entropy: Entropy::open()?,
            clock: Clock::default(),
            identity: Identity::set_up(),
            page_cache: PageCache::open().ok(),
            epoch: Err(anyhow!("the host has begun no epoch")),
            channel: Channel::connect().context("cannot reach the host over vsock")?,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        loop {
            self.tasks.advance(&mut self.channel);
            self.channel.flush()?;
            // Each source gets one turn a round, so a chatty call starves no other.
            for event in self.wait()? {
                match event {
                    Event::Requests => self.serve()?,
                    Event::ChildEnded => self.reap(),
                    Event::Call(index, source) => {
                        self.tasks.calls[index].ready(source, &mut self.channel)
                    }
                }
            }
        }
    }

    /// Sleeps until there is something to do. An idle guest has no timer.
    fn wait(&self) -> Result<Vec<Event>> {
        let mut events = vec![Event::Requests, Event::ChildEnded];
        let mut fds =
            vec![self.channel.interest(), PollFd::new(&self.child_signals, PollFlags::IN)];
        for (index, call) in self.tasks.calls.iter().enumerate() {
            for (source, fd, flags) in call.interests(self.channel.takes_output()) {
                events.push(Event::Call(index, source));
                fds.push(PollFd::from_borrowed_fd(fd, flags));
            }
        }
        let owes_output = |call: &Call| call.owes_output(self.channel.takes_output());
        let now = self.tasks.calls.iter().any(owes_output).then(Instant::now);
        let deadline = self.tasks.deadline().into_iter().chain(now).min();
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
            let call = self.tasks.calls.iter_mut().rfind(|call| call.answers_to(key));
            match (request, call) {
                (Request::Begin(_), _)
                    if matches!(requests.peek(), Some((_, Request::Begin(_)))) => {}
                (Request::Begin(begin), _) => self.epoch = self.begin(begin).map(|()| key.epoch),
                (Request::Exec(exec), _) => {
                    self.start(
                        key,
                        Start { task: Task::Run(exec, Setting::default()), window: None },
                    );
                }
                (Request::Start(start), _) => self.start(key, start),
                (Request::Freeze, _) => self.tasks.freeze(key, &mut self.channel),
                (Request::Thaw, _) if self.epoch.as_ref().ok() == Some(&key.epoch) => {
                    self.tasks.thaw()
                }
                (Request::Thaw, _) => {}
                (Request::Ping, _) => {
                    let busy = self.tasks.calls.iter().any(Call::is_busy);
                    self.channel.send(key, Reply::Hello { version: VERSION });
                    self.channel.send(key, Reply::Pong { busy });
                }
                (Request::Stdin(bytes), Some(call)) => call.feed(key, &bytes, &mut self.channel),
                (Request::CloseStdin, Some(call)) => call.close_stdin(),
                (Request::Kill, Some(call)) => call.cancel(key),
                (Request::Credit(bytes), Some(call)) => call.add_credit(key, bytes),
                (Request::Resize(size), Some(call)) => call.resize(size),
                (Request::Signal(signal), Some(call)) => call.signal(signal),
                // The call ended while this was on its way.
                (_, None) => {}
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
        self.tasks.calls.iter_mut().for_each(Call::abandon);
        self.tasks.skip_ids(begin.now_ns);
        fresh
    }

    fn start(&mut self, key: Key, start: Start) {
        let admitted = self.admit(key, &start.task);
        if let Err(error) = admitted.and_then(|()| self.tasks.start(key, start, &mut self.channel))
        {
            self.channel.send(key, Reply::Failed(format!("{error:#}")));
        }
    }

    fn admit(&mut self, key: Key, task: &Task) -> Result<()> {
        let epoch = *self.epoch.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        ensure!(key.epoch == epoch, "the call is from epoch {}, and this is {epoch}", key.epoch);
        if let Task::Run(exec, _) | Task::RunNamed(exec, ..) = task {
            self.clock.correct(exec.now_ns)?;
        }
        Ok(())
    }

    fn reap(&mut self) {
        // Signals merge, so this one says only that there is at least one child to collect.
        let _ =
            rustix::io::read(&self.child_signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.tasks.calls.iter_mut().for_each(|call| call.reaped(pid, status));
        }
        // Before the monitor hears of a call's end, since a checkpoint may follow.
        self.page_cache.iter_mut().for_each(PageCache::drop_copies);
    }
}
