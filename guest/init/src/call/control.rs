//! What the host can do to a call that has started, and ask about it.

use coppice_protocol::{Process, Size};
use rustix::process::{Signal, kill_process};

use super::{Call, KILLED, Role, Stage};
use crate::cgroup::Cgroup;
use crate::channel::{Channel, Key};
use crate::client::{Client, Stream};
use crate::exchange::Exchange;
use crate::pipes::{Input, MAX_INPUT};

impl Call {
    /// Whether requests with this key are for it.
    pub fn answers_to(&self, key: Key) -> bool {
        self.key == Some(key) || self.readers.iter().any(|reader| reader.client.key() == key)
    }

    pub(super) fn clients(&mut self) -> impl Iterator<Item = &mut Client> {
        self.client.iter_mut().chain(self.readers.iter_mut().map(|reader| &mut reader.client))
    }

    pub fn feed(&mut self, key: Key, bytes: &[u8], channel: &mut Channel) {
        if let Some(client) = self.clients().find(|client| client.key() == key) {
            client.note_input(bytes.len());
        }
        if let Some(Exchange { request, .. }) = &mut self.exchange {
            request.note(bytes);
            self.stdin.keep_open(request.is_whole());
        }
        if !self.stdin.push(bytes) {
            let mib = MAX_INPUT >> 20;
            let why =
                format!("coppice-init: killed: no room for unread input (at most {mib} MiB)\n");
            self.emit(Stream::Stderr, why.as_bytes(), channel);
            self.kill();
        }
    }

    pub fn close_stdin(&mut self) {
        self.stdin.end();
    }

    pub fn add_credit(&mut self, key: Key, bytes: u32) {
        if let Some(client) = self.clients().find(|client| client.key() == key) {
            client.add_credit(bytes);
        }
    }

    pub fn resize(&self, size: Size) {
        if let Some(terminal) = &self.terminal {
            let _ = terminal.resize(size);
        }
    }

    pub fn signal(&mut self, signal: u8) {
        use libc::{SIGINT, SIGKILL, SIGQUIT, SIGTERM};
        if matches!(self.stage, Stage::Running(_)) {
            self.signalled = Some(signal);
            // These mean "stop", whatever code a program then chooses to exit with.
            self.ending.stopped |= matches!(signal.into(), SIGINT | SIGKILL | SIGQUIT | SIGTERM);
        }
        match Signal::from_named_raw(signal.into()) {
            Some(Signal::KILL) => self.kill(),
            Some(signal) => {
                for pid in self.cgroup.iter().flat_map(Cgroup::processes) {
                    let _ = kill_process(pid, signal);
                }
            }
            None => {}
        }
    }

    pub fn kill(&mut self) {
        if let Some(cgroup) = &self.cgroup {
            cgroup.kill();
        }
        match self.stage {
            // It may have left its cgroup. The id is still its own, as we have not reaped it.
            Stage::Running(pid) => drop(kill_process(pid, Signal::KILL)),
            Stage::Connected(_) => self.stage = Stage::Reaped(KILLED),
            Stage::Reaped(_) | Stage::Ended => {}
        }
        self.killed = true;
        self.deadline = None;
        self.stdin = Input::default();
    }

    /// The host has given up on its request.
    pub fn cancel(&mut self, key: Key) {
        self.readers.retain(|reader| reader.client.key() != key);
        if self.key == Some(key) {
            self.remove();
        }
    }

    /// Kills it, and keeps no record of it.
    pub fn remove(&mut self) {
        self.kill();
        self.forget();
    }

    pub(super) fn forget(&mut self) {
        if matches!(self.role, Role::Background) {
            self.role = Role::Foreground;
            self.name = None;
        }
    }

    /// Lets the call run on with nobody listening.
    pub fn abandon(&mut self) {
        let own = self.client.take().is_some();
        self.readers.clear();
        if own && matches!(self.role, Role::Port) {
            self.kill();
        } else if own && self.terminal.is_none() {
            self.stdin.end();
        }
        self.key = None;
        self.starter = None;
    }

    pub fn is_background(&self) -> bool {
        matches!(self.role, Role::Background)
    }

    pub fn has_ended(&self) -> bool {
        self.stage == Stage::Ended
    }

    /// Whether it holds a user's processes, or has a service at work.
    pub fn is_busy(&self) -> bool {
        match (&self.role, &self.cgroup) {
            (Role::Service(service), Some(cgroup)) => {
                service.has_users_processes(|| cgroup.processes().len())
            }
            (_, Some(cgroup)) => cgroup.populated(),
            (_, None) => !self.has_ended(),
        }
    }

    /// Its entry in the list of processes, if it has one.
    pub fn process(&self) -> Option<Process> {
        let mut process = Process::new(self.id, self.command.clone());
        process.name = self.name.clone();
        process.running = !self.is_over();
        process.exit_code = self.has_ended().then_some(self.ending.exit.code);
        process.attached = self.client.is_some() || !self.readers.is_empty();
        let listed = match self.role {
            // One that was refused may not have been reaped yet.
            Role::Foreground => process.running && self.ending.refusal.is_none(),
            Role::Background => true,
            Role::Service(_) | Role::Port => false,
        };
        listed.then_some(process)
    }
}
