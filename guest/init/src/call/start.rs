//! The three ways in which a call begins: as a program, a service, or a connection to one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use coppice_protocol::{Exec, Program, Setting};
use rustix::pipe::{PipeFlags, pipe_with};

use super::{Call, Role, Stage};
use crate::cgroup::{Cgroup, Cgroups};
use crate::child::{self, Ends};
use crate::client::Client;
use crate::clock::after;
use crate::exchange::Exchange;
use crate::pipes::{Input, Medium, Output};
use crate::service::Service;
use crate::terminal::Terminal;
use crate::{port, sys};

/// Where the output of a call is taken to be endless, if nobody is reading along.
const ENDLESS: u64 = 256 << 20;
const LONGEST_COMMAND: usize = 256;

impl Call {
    pub fn program(
        id: u64,
        exec: &Exec,
        setting: &Setting,
        client: Client,
        cgroups: &mut Cgroups,
        null: BorrowedFd,
    ) -> Result<Self> {
        let cgroup = cgroups.for_call(setting).context("cannot create a cgroup")?;
        let mut call = Self::new(id, exec, setting, Some(client));
        if let Some(size) = setting.terminal {
            let (terminal, input, output) =
                Terminal::open(size).context("cannot open a terminal")?;
            call.fork(exec, cgroup, [terminal.theirs(); 3], true)?;
            call.terminal = Some(terminal);
            call.stdin = input;
            call.outputs[0] = output;
        } else {
            let input = exec.stdin.then(Input::open).transpose();
            let (ours, theirs) = input.context("cannot create stdin")?.unzip();
            call.stdin = ours.unwrap_or_default();
            call.fork_with_pipes(exec, cgroup, theirs.as_ref().map_or(null, AsFd::as_fd))?;
        }
        Ok(call)
    }

    pub fn service(
        id: u64,
        mut service: Service,
        listener: BorrowedFd,
        cgroups: &Cgroups,
    ) -> Result<Self> {
        let cgroup = cgroups.for_service(id).context("cannot create a cgroup")?;
        let mut call = Self::new(id, service.name.exec(), &Setting::default(), None);
        call.fork_with_pipes(service.name.exec(), cgroup, listener)?;
        if let Stage::Running(pid) = call.stage {
            service.runs_as(pid);
        }
        call.role = Role::Service(Box::new(service));
        Ok(call)
    }

    /// A call to the service with this id. Its input starts with `preface`.
    pub fn connection(
        id: u64,
        exec: &Exec,
        client: Client,
        (service, socket): (u64, OwnedFd),
        preface: &[u8],
        exchange: Option<Exchange>,
    ) -> Result<Self> {
        let mut call = Self::new(id, exec, &Setting::default(), Some(client));
        call.stage = Stage::Connected(service);
        call.exchange = exchange;
        call.stdin = Input::over(socket.try_clone()?, Medium::Socket);
        call.outputs[0] = Output::over(socket, Medium::Socket);
        let _ = call.stdin.push(preface);
        if !exec.stdin {
            call.stdin.end();
        }
        Ok(call)
    }

    fn new(id: u64, exec: &Exec, setting: &Setting, client: Option<Client>) -> Self {
        let collected = client.as_ref().is_some_and(|client| !client.has_flow_control());
        let endless = (collected && !setting.background).then_some(ENDLESS);
        let key = client.as_ref().map(Client::key);
        let (client, starter) = if setting.background { (None, client) } else { (client, None) };
        let role = if setting.background {
            Role::Background
        } else if port::is_connection(&exec.program) {
            Role::Port
        } else {
            Role::Foreground
        };
        Self {
            id,
            key,
            command: describe(&exec.program),
            name: None,
            role,
            stage: Stage::Reaped(0),
            client,
            starter,
            cgroup: None,
            stdin: Input::default(),
            outputs: Default::default(),
            logs: Default::default(),
            readers: Vec::new(),
            copies: Default::default(),
            terminal: None,
            exchange: None,
            refusal: None,
            deadline: after(exec.timeout_ms),
            output_left: setting.output_bytes.or(endless).unwrap_or(u64::MAX),
            killed: false,
            signalled: None,
            ending: Default::default(),
        }
    }

    fn fork_with_pipes(&mut self, exec: &Exec, cgroup: Cgroup, stdin: BorrowedFd) -> Result<()> {
        let output = || Output::open().context("cannot create an output pipe");
        let (stdout, their_stdout) = output()?;
        let (stderr, their_stderr) = output()?;
        self.outputs = [stdout, stderr];
        self.fork(exec, cgroup, [stdin, their_stdout.as_fd(), their_stderr.as_fd()], false)
    }

    fn fork(
        &mut self,
        exec: &Exec,
        cgroup: Cgroup,
        [stdin, stdout, stderr]: [BorrowedFd; 3],
        terminal: bool,
    ) -> Result<()> {
        let (refusal, theirs) =
            pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).context("cannot create a pipe")?;
        let Some(pid) = sys::fork_into(cgroup.dir()).context("cannot start a process")? else {
            let ends = Ends { stdin, stdout, stderr, terminal, refusal: theirs.as_fd() };
            child::run(exec, &ends, self.is_background())
        };
        self.stage = Stage::Running(pid);
        self.cgroup = Some(cgroup);
        self.refusal = Some(refusal);
        Ok(())
    }
}

fn describe(program: &Program) -> String {
    let words = match program {
        Program::Argv(argv) => argv.as_slice(),
        Program::Shell(command) => std::slice::from_ref(command),
    };
    let spaced = words.iter().flat_map(|word| [' '].into_iter().chain(word.chars()));
    spaced.skip(1).take(LONGEST_COMMAND).collect()
}
