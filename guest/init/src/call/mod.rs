//! The life of one call, from its fork until the last trace of it has gone.

mod control;
mod copies;
mod freezing;
mod readers;
mod start;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use coppice_protocol::{Resource, pack};
use rustix::event::PollFlags;
use rustix::process::{Pid, WaitStatus};

use crate::cgroup::Cgroup;
use crate::channel::{Channel, Key};
use crate::child;
use crate::client::{Client, Ending, Stream};
use crate::clock::passed;
use crate::exchange::Exchange;
use crate::log::Log;
use crate::pipes::{Input, Output};
use crate::service::Service;
use crate::terminal::Terminal;
use copies::Copies;
use readers::Reader;

const TIMED_OUT: i32 = 124;
const KILLED: i32 = 128 + libc::SIGKILL;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The first process is alive.
    Running(Pid),
    /// It has no process, but a connection to the service with this id.
    Connected(u64),
    /// It has ended with this code. If we killed it, its other processes may not be dead yet.
    Reaped(i32),
    /// Its output and ending are settled, but processes may live on.
    Ended,
}

enum Role {
    Foreground,
    /// Its ending and its logs are kept until it is removed.
    Background,
    Service(Box<Service>),
    /// It carries a connection to a port, and goes with its client.
    Port,
}

/// One of a call's descriptors.
#[derive(Clone, Copy)]
pub enum Source {
    Stdin,
    Output(Stream),
    Refusal,
    Population,
    Forks,
}

/// What has become of a connection: the service's ending if it died, and its last words.
pub type Fate = (Ending, Vec<u8>);

pub struct Call {
    pub id: u64,
    /// Whose requests reach it, besides its readers'.
    key: Option<Key>,
    command: String,
    pub name: Option<String>,
    role: Role,
    stage: Stage,
    client: Option<Client>,
    /// Waits to hear that it has started in the background.
    starter: Option<Client>,
    /// Gone once the call has ended and has no process left.
    cgroup: Option<Cgroup>,
    stdin: Input,
    outputs: [Output; 2],
    /// The output that no client of its own was there to take.
    logs: [Log; 2],
    readers: Vec<Reader>,
    copies: Copies,
    terminal: Option<Terminal>,
    /// For a connection that may serve again.
    exchange: Option<Exchange>,
    /// Where the child says why it could not start.
    refusal: Option<OwnedFd>,
    deadline: Option<Instant>,
    output_left: u64,
    killed: bool,
    /// The last signal that the host had sent to it.
    signalled: Option<u8>,
    /// As much of it as is known.
    ending: Ending,
}

impl Call {
    pub fn deadline(&self) -> Option<Instant> {
        let readers = self.readers.iter().filter_map(Reader::deadline);
        self.deadline.into_iter().chain(readers).chain(self.next_copy()).min()
    }

    /// Takes note if `pid` was the call's first process.
    pub fn reaped(&mut self, pid: Pid, status: WaitStatus) {
        if self.stage == Stage::Running(pid) {
            let signalled = || 128 + status.terminating_signal().unwrap_or(0);
            self.stage = Stage::Reaped(status.exit_status().unwrap_or_else(signalled));
            self.deadline = None;
            if matches!(self.role, Role::Service(_)) {
                self.kill();
            }
        }
    }

    /// What to wait for. Output for the host stays in its pipe until the host has room.
    pub fn interests(
        &self,
        room: bool,
    ) -> impl Iterator<Item = (Source, BorrowedFd<'_>, PollFlags)> {
        let [stdout, stderr] = Stream::BOTH.map(|stream| {
            let wanted = match &self.client {
                Some(client) => client.takes(stream, room),
                None => self.log_has_room(stream),
            };
            let pipe = self.outputs[stream as usize].pipe().filter(|_| wanted);
            (Source::Output(stream), pipe, PollFlags::IN)
        });
        let emptying = matches!(self.stage, Stage::Reaped(_) | Stage::Ended);
        let cgroup = self.cgroup.as_ref();
        let refusal = self.starter.as_ref().and(self.refusal.as_ref());
        let all = [
            (Source::Stdin, self.stdin.waiting(), PollFlags::OUT),
            stdout,
            stderr,
            (Source::Refusal, refusal.map(AsFd::as_fd), PollFlags::IN),
            (Source::Forks, cgroup.and_then(Cgroup::fork_events), PollFlags::PRI),
            (Source::Population, cgroup.filter(|_| emptying).map(Cgroup::events), PollFlags::PRI),
        ];
        all.into_iter().filter_map(|(source, fd, flags)| Some((source, fd?, flags)))
    }

    pub fn ready(&mut self, source: Source, channel: &mut Channel) {
        match source {
            Source::Stdin => self.stdin.write(),
            Source::Output(stream) => {
                self.forward(stream, u64::MAX, channel);
                self.hear_keeper();
            }
            Source::Refusal => self.confirm_start(channel),
            Source::Forks => self.check_forks(),
            Source::Population => {}
        }
    }

    /// Moves through as many stages as it can.
    pub fn advance(&mut self, channel: &mut Channel) {
        if passed(self.deadline) {
            self.ending.exit.timed_out = true;
            self.kill();
        }
        if let Stage::Reaped(code) = self.stage
            && !(self.killed && self.cgroup.as_ref().is_some_and(Cgroup::populated))
        {
            self.end(code, channel);
        }
        if passed(self.next_copy()) {
            self.copy_logs(channel);
        }
        let ended = self.has_ended();
        if let Some(client) = self.client.take_if(|_| ended) {
            client.answer(&self.ending, channel);
            self.key = None;
        } else if let Some(client) = &mut self.client {
            client.grant(self.stdin.backlog(), channel);
        }
        self.serve_readers(channel);
    }

    /// Gives up its cgroup, if it has ended and has no process left.
    pub fn take_spent_cgroup(&mut self) -> Option<Cgroup> {
        let has_ended = self.has_ended();
        self.cgroup.take_if(|cgroup| has_ended && !cgroup.populated())
    }

    /// Whether the monitor waits for its end.
    pub fn is_awaited(&self) -> bool {
        self.client.is_some() && matches!(self.role, Role::Foreground)
    }

    /// Whether it has ended, and so has all that it started.
    pub fn is_over(&self) -> bool {
        self.has_ended() && !self.is_busy()
    }

    /// Whether the monitor is about to hear of its end.
    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Reaped(_))
    }

    pub fn is_gone(&self) -> bool {
        let silent = self.outputs.iter().all(|output| output.pipe().is_none());
        let is_wanted = self.is_background() || !self.readers.is_empty();
        self.has_ended() && self.cgroup.is_none() && silent && !is_wanted
    }

    /// The service that it is, while that takes connections.
    pub fn as_service(&self) -> Option<&Service> {
        match &self.role {
            Role::Service(service) if !self.killed => Some(service),
            _ => None,
        }
    }

    pub fn as_service_mut(&mut self) -> Option<&mut Service> {
        match &mut self.role {
            Role::Service(service) if !self.killed => Some(service),
            _ => None,
        }
    }

    /// For a connection that has had its whole reply and can serve again: its service, and itself.
    pub fn free_connection(&mut self) -> Option<(u64, OwnedFd)> {
        let Stage::Connected(service) = self.stage else { return None };
        let Exchange { request, reply } = self.exchange.as_ref()?;
        let free = request.is_whole() && reply.is_whole() && self.stdin.backlog() == 0;
        Some(service).zip(free.then(|| self.outputs[0].close())?)
    }

    /// For a connection that is over, what became of it. Its service is among `calls`.
    pub fn fate(&self, calls: &[Self]) -> Option<Fate> {
        let Stage::Connected(id) = self.stage else { return None };
        if self.exchange.as_ref().is_some_and(|exchange| exchange.reply.is_whole()) {
            return Some(Fate::default());
        }
        let service = calls.iter().find(|call| call.id == id)?;
        if service.has_ended() {
            let stderr = &service.logs[Stream::Stderr as usize];
            return Some((service.ending.clone(), stderr.copy_from(stderr.start())));
        }
        let answered = self.outputs[0].pipe().is_none() && !service.as_service()?.is_exiting();
        answered.then(Fate::default)
    }

    pub fn meet(&mut self, (ending, last_words): Fate, channel: &mut Channel) {
        self.emit(Stream::Stderr, &last_words, channel);
        self.stage = Stage::Reaped(ending.exit.code);
        self.deadline = None;
        self.ending = ending;
        self.advance(channel);
    }

    /// Passes on one chunk of at most `limit` bytes, and returns its length.
    fn forward(&mut self, stream: Stream, limit: u64, channel: &mut Channel) -> Option<u64> {
        let chunk = self.outputs[stream as usize].read(limit)?;
        let len = chunk.len() as u64;
        self.exchange.iter_mut().for_each(|exchange| exchange.reply.note(&chunk));
        if !self.has_ended() {
            let allowed = len.min(self.output_left);
            self.output_left -= allowed;
            self.emit(stream, &chunk[..allowed as usize], channel);
            if allowed < len {
                self.clients().for_each(|client| client.truncated = true);
                self.exceed(Resource::Output);
            }
        } else if self.is_background() && self.output_left >= len {
            // What it left behind writes to its log.
            self.output_left -= len;
            self.emit(stream, &chunk, channel);
        }
        Some(len)
    }

    /// Passes on all that its pipes hold now.
    fn drain(&mut self, channel: &mut Channel) {
        for stream in Stream::BOTH {
            let mut held = self.outputs[stream as usize].held();
            while let Some(len) = self.forward(stream, held, channel) {
                held -= len;
            }
        }
    }

    fn emit(&mut self, stream: Stream, bytes: &[u8], channel: &mut Channel) {
        match &mut self.client {
            Some(client) => client.send(stream, bytes, channel),
            None => self.logs[stream as usize].push(bytes),
        }
    }

    fn check_forks(&mut self) {
        if self.cgroup.as_mut().is_some_and(Cgroup::ran_out_of_processes) {
            self.exceed(Resource::Processes);
        }
    }

    fn exceed(&mut self, resource: Resource) {
        if self.ending.exceeded.is_none() {
            self.ending.exceeded = Some(resource);
        }
        if !self.killed {
            self.kill();
        }
    }

    /// For a child that has either become its program or said why not.
    fn confirm_start(&mut self, channel: &mut Channel) {
        if let Some(pipe) = self.refusal.take() {
            self.ending.refusal = child::refusal(pipe);
        }
        match self.starter.take() {
            Some(starter) if self.ending.refusal.is_some() => {
                starter.answer(&self.ending, channel);
                self.forget();
            }
            Some(starter) => starter.conclude(&pack(&self.id), channel),
            None => {}
        }
    }

    /// The call's output ends with what its pipes hold now.
    fn end(&mut self, code: i32, channel: &mut Channel) {
        self.confirm_start(channel);
        self.check_forks();
        self.drain(channel);
        self.copy_logs(channel);
        let Ending { exit, exceeded, stopped, .. } = &mut self.ending;
        *stopped |= self.signalled.is_some_and(|signal| code == 128 + i32::from(signal));
        exit.code = if exit.timed_out { TIMED_OUT } else { code };
        exit.out_of_memory |= self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory);
        if exceeded.is_none() && code != 0 && !exit.out_of_memory && root_is_full() {
            *exceeded = Some(Resource::Disk);
        }
        if self.cgroup.is_none() {
            // A service learns from this that its caller has gone.
            self.outputs[0].close();
        }
        self.stage = Stage::Ended;
        self.stdin = Input::default();
        self.terminal = None;
    }
}

/// The kernel answers this from memory.
fn root_is_full() -> bool {
    const SLACK: u64 = 1 << 20;
    rustix::fs::statvfs("/").is_ok_and(|root| {
        let writable = !root.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
        let no_inode = root.f_files > 0 && root.f_ffree == 0;
        writable && root.f_blocks > 0 && (root.f_bavail * root.f_frsize < SLACK || no_inode)
    })
}
