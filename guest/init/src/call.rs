//! The life of one call, from its fork until the last trace of it has gone.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_protocol::{Exec, Exit, Reply};
use rustix::event::PollFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitStatus, kill_process};

use crate::cgroup::{Cgroup, Cgroups};
use crate::channel::{Channel, Key};
use crate::child::{self, Ends};
use crate::pipes::{Input, MAX_INPUT, Output};
use crate::sys;

const TIMED_OUT: i32 = 124;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The first process is alive.
    Running(Pid),
    /// It has ended with this code. If we killed it, the others may not be dead yet.
    Reaped(i32),
    /// The last of its output is being sent.
    Flushing(Exit),
    /// The host has its answer, but processes may live on.
    Answered,
}

/// One of a call's descriptors.
#[derive(Clone, Copy)]
pub enum Source {
    Stdin,
    Stdout,
    Stderr,
    Cgroup,
}

pub struct Call {
    pub key: Key,
    stage: Stage,
    /// Gone once the call is answered and has no process left.
    cgroup: Option<Cgroup>,
    stdin: Input,
    stdout: Output,
    stderr: Output,
    /// Where the child says why it could not start.
    refusal: Option<OwnedFd>,
    deadline: Option<Instant>,
    killed: bool,
    timed_out: bool,
    abandoned: bool,
}

impl Call {
    pub fn start(key: Key, exec: &Exec, cgroups: &mut Cgroups, null: BorrowedFd) -> Result<Self> {
        let cgroup = cgroups.create().context("cannot create a cgroup")?;
        let input = exec.stdin.then(Input::open).transpose();
        let (stdin, their_stdin) = input.context("cannot create stdin")?.unzip();
        let output = || Output::open(exec.output_limit).context("cannot create an output pipe");
        let ((stdout, their_stdout), (stderr, their_stderr)) = (output()?, output()?);
        let (refusal, their_refusal) =
            pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).context("cannot create a pipe")?;

        let Some(pid) = sys::fork_into(cgroup.dir()).context("cannot start a process")? else {
            let ends = Ends {
                stdin: their_stdin.as_ref().map_or(null, AsFd::as_fd),
                stdout: their_stdout.as_fd(),
                stderr: their_stderr.as_fd(),
                refusal: their_refusal.as_fd(),
            };
            child::run(exec, &ends)
        };
        let timeout = exec.timeout_ms.map(Duration::from_millis);
        Ok(Self {
            key,
            stage: Stage::Running(pid),
            cgroup: Some(cgroup),
            stdin: stdin.unwrap_or_default(),
            stdout,
            stderr,
            refusal: Some(refusal),
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            killed: false,
            timed_out: false,
            abandoned: false,
        })
    }

    pub fn feed(&mut self, bytes: &[u8], channel: &mut Channel) {
        if !self.stdin.push(bytes) {
            let mib = MAX_INPUT >> 20;
            let why =
                format!("coppice-init: killed: no room for unread input (at most {mib} MiB)\n");
            channel.send(self.key, Reply::Stderr(why.into()));
            self.kill();
        }
    }

    pub fn close_stdin(&mut self) {
        self.stdin.end();
    }

    pub fn kill(&mut self) {
        if let Some(cgroup) = &self.cgroup {
            cgroup.kill();
        }
        if let Stage::Running(pid) = self.stage {
            // It may have left its cgroup. The id is still its own, as we have not reaped it.
            let _ = kill_process(pid, Signal::KILL);
        }
        self.killed = true;
        self.deadline = None;
        self.stdin = Input::default();
    }

    /// Lets the call run on with nobody listening.
    pub fn abandon(&mut self) {
        if !self.abandoned {
            self.abandoned = true;
            self.stdin.end();
            self.stdout.mute();
            self.stderr.mute();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Takes note if `pid` was the call's first process.
    pub fn reaped(&mut self, pid: Pid, status: WaitStatus) {
        if self.stage == Stage::Running(pid) {
            let signalled = || 128 + status.terminating_signal().unwrap_or(0);
            self.stage = Stage::Reaped(status.exit_status().unwrap_or_else(signalled));
            self.deadline = None;
            self.stdin = Input::default();
        }
    }

    /// What to wait for. Output for the host stays in its pipe until the channel has room.
    pub fn interests(
        &self,
        room: bool,
    ) -> impl Iterator<Item = (Source, BorrowedFd<'_>, PollFlags)> {
        let [stdout, stderr] = [&self.stdout, &self.stderr]
            .map(|output| output.pipe().filter(|_| room || !output.is_wanted()));
        let emptying = matches!(self.stage, Stage::Reaped(_) | Stage::Answered);
        let events = self.cgroup.as_ref().filter(|_| emptying).map(Cgroup::events);
        let all = [
            (Source::Stdin, self.stdin.waiting(), PollFlags::OUT),
            (Source::Stdout, stdout, PollFlags::IN),
            (Source::Stderr, stderr, PollFlags::IN),
            (Source::Cgroup, events, PollFlags::PRI),
        ];
        all.into_iter().filter_map(|(source, fd, flags)| Some((source, fd?, flags)))
    }

    pub fn ready(&mut self, source: Source, channel: &mut Channel) {
        let mut reply = None;
        match source {
            Source::Stdin => self.stdin.write(),
            Source::Stdout => reply = self.stdout.read().map(Reply::Stdout),
            Source::Stderr => reply = self.stderr.read().map(Reply::Stderr),
            Source::Cgroup if self.stage == Stage::Answered => self.drop_cgroup_if_empty(),
            Source::Cgroup => {}
        }
        if let Some(reply) = reply {
            channel.send(self.key, reply);
        }
    }

    /// Moves through as many stages as it can.
    pub fn advance(&mut self, channel: &mut Channel) {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.timed_out = true;
            self.kill();
        }
        if let Stage::Reaped(code) = self.stage
            && !(self.killed && self.cgroup.as_ref().is_some_and(Cgroup::populated))
        {
            self.stdout.seal();
            self.stderr.seal();
            self.stage = Stage::Flushing(Exit {
                code: if self.timed_out { TIMED_OUT } else { code },
                timed_out: self.timed_out,
                out_of_memory: self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory),
                truncated: self.stdout.is_truncated() || self.stderr.is_truncated(),
            });
        }
        if let Stage::Flushing(exit) = self.stage
            && !self.stdout.is_wanted()
            && !self.stderr.is_wanted()
        {
            let refusal = self.refusal.take().and_then(child::refusal);
            if !self.abandoned {
                channel.send(self.key, refusal.map_or(Reply::Exit(exit), Reply::Failed));
            }
            self.stage = Stage::Answered;
            self.drop_cgroup_if_empty();
        }
    }

    pub fn is_gone(&self) -> bool {
        self.cgroup.is_none() && self.stdout.pipe().is_none() && self.stderr.pipe().is_none()
    }

    fn drop_cgroup_if_empty(&mut self) {
        self.cgroup.take_if(|cgroup| !cgroup.populated());
    }
}
