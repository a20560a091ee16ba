//! `exec`, `run` and `attach`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use coppice_api::{AttachRequest, Encoding, ExecRequest, Outcome, Tty, WaitRequest, routes};
use coppice_client::{Client, Event, Stream};
use coppice_protocol::Resource;
use serde_json::json;

use crate::flags::{Access, Background, Call, Source, Streams};
use crate::input::Stdin;
use crate::output::{Output, notice, set_bytes};
use crate::throwaway::Throwaways;
use crate::{live, monitor, up};

/// The monitor's own limit on the output of a call that does not stream.
const ENDLESS_OUTPUT: u64 = 256 << 20;

/// A call that has ended.
pub struct Ended {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub outcome: Outcome,
}

impl Ended {
    /// Of an outcome in base64.
    fn decode(outcome: Outcome) -> Result<Self> {
        Ok(Self { stdout: decode(&outcome.stdout)?, stderr: decode(&outcome.stderr)?, outcome })
    }

    fn print_as_json(self, out: Output) -> Result<ExitCode> {
        let mut result = json!(self.outcome);
        set_bytes(&mut result, "stdout", &self.stdout);
        set_bytes(&mut result, "stderr", &self.stderr);
        out.quiet_result(&result)?;
        Ok(report(&self.outcome))
    }
}

pub fn decode(base64: &str) -> Result<Vec<u8>> {
    Encoding::Base64.decode(base64).context("the output from the monitor is not base64")
}

/// Makes a call whose input and output are any bytes.
pub fn call(
    client: &mut Client,
    id: &str,
    request: ExecRequest,
    input: Option<&[u8]>,
) -> Result<Ended> {
    let stdin = input.map(|bytes| Encoding::Base64.encode(bytes));
    let request = ExecRequest { stdin, encoding: Some(Encoding::Base64), ..request };
    Ended::decode(client.call(routes::EXEC.at([id]), &request)?)
}

pub fn exec(
    out: Output,
    id: &str,
    atomic: bool,
    ok_exit_codes: Vec<u8>,
    command: &Call,
) -> Result<ExitCode> {
    let count_pages = atomic.then_some(out.json);
    let ok_exit_codes = Some(ok_exit_codes).filter(|codes| !codes.is_empty());
    let request =
        ExecRequest { atomic: Some(atomic), ok_exit_codes, count_pages, ..request(command) };
    let stdin = command.streams.stdin.then(Stdin::read_ahead).transpose()?;
    // An atomic call has its sandbox to itself, so another call there that feeds it has to be first.
    if let Some(stdin) = stdin.as_ref().filter(|_| atomic && !io::stdin().is_terminal()) {
        stdin.give_head_start();
    }
    make(out, monitor::connect()?, id, request, stdin)
}

pub fn detach(out: Output, id: &str, background: Background, command: &Call) -> Result<()> {
    let mut client = monitor::connect()?;
    let request = ExecRequest { name: background.name.clone(), ..request(command) };
    let started = client.call(routes::START_PROCESS.at([id]), &request)?;
    if let Some(port) = background.wait_port {
        let process = Some(background.name.unwrap_or_else(|| started.id.to_string()));
        let wait = WaitRequest { process, timeout_ms: None };
        client.call(routes::WAIT_FOR_PORT.at([id, &port.to_string()]), &wait)?;
    }
    out.result(&started, [started.id])
}

pub fn run(out: Output, source: &Source, access: &Access, command: &Call) -> Result<ExitCode> {
    let sandbox = access.request(source)?;
    let mut client = up::monitor_for(source)?;
    let mut throwaways = Throwaways::new(&client, "run")?;
    let sandbox = throwaways.create(sandbox)?;
    let mut request = request(command);
    if let Some(argv) = request.argv.as_mut().filter(|argv| argv.is_empty()) {
        let images = client.call(routes::LIST_IMAGES.at([]), &())?.images;
        let image = images.into_iter().find(|image| Some(&image.name) == sandbox.image.as_ref());
        *argv = image.map(|image| image.command).unwrap_or_default();
        ensure!(!argv.is_empty(), "give a command: the image has no ENTRYPOINT or CMD");
    }
    let stdin = command.streams.stdin.then(Stdin::read_ahead).transpose()?;
    let status = make(out, client, &sandbox.id.to_string(), request, stdin)?;
    if sandbox.volumes.iter().any(|volume| !volume.read_only) {
        throwaways.remove()?;
    }
    Ok(status)
}

pub fn attach(out: Output, id: &str, process: &str, streams: Streams) -> Result<ExitCode> {
    let stdin = streams.stdin.then(Stdin::read_ahead).transpose()?;
    let mut client = monitor::connect()?;
    let target = routes::ATTACH.at([id, process]);
    if out.json && stdin.is_none() {
        let request =
            AttachRequest { encoding: Some(Encoding::Base64), ..AttachRequest::default() };
        return Ended::decode(client.call(target, &request)?)?.print_as_json(out);
    }
    follow(out, client.open(target, &AttachRequest::default())?, stdin, streams.tty)
}

/// It streams, unless the result is JSON and there is no input.
fn make(
    out: Output,
    mut client: Client,
    id: &str,
    mut request: ExecRequest,
    stdin: Option<Stdin>,
) -> Result<ExitCode> {
    if out.json {
        if stdin.is_none() {
            return call(&mut client, id, request, None)?.print_as_json(out);
        }
        request.limits.get_or_insert_default().output_bytes.get_or_insert(ENDLESS_OUTPUT);
    }
    follow(out, client.open(routes::EXEC.at([id]), &request)?, stdin, request.tty.is_some())
}

fn follow(out: Output, call: Stream, stdin: Option<Stdin>, tty: bool) -> Result<ExitCode> {
    if !out.json {
        return Ok(report(&live::join(call, stdin, tty)?));
    }
    if let Some(stdin) = stdin {
        stdin.feed(call.input())?;
    }
    gather(call)?.print_as_json(out)
}

/// Keeps as much of a streaming call's output as a plain reply would have.
fn gather(mut call: Stream) -> Result<Ended> {
    const KEPT: usize = 8 << 20;
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut truncated = false;
    loop {
        let (kept, bytes) = match call.receive()? {
            Event::Stdout(bytes) => (&mut stdout, bytes),
            Event::Stderr(bytes) => (&mut stderr, bytes),
            Event::End(mut outcome) => {
                outcome.truncated |= truncated;
                return Ok(Ended { stdout, stderr, outcome });
            }
        };
        let room = KEPT - kept.len();
        truncated |= bytes.len() > room;
        kept.extend(bytes.into_iter().take(room));
    }
}

fn request(command: &Call) -> ExecRequest {
    let mut request = command.request();
    if command.streams.tty {
        let (rows, cols) = live::size().unzip();
        request.tty = Some(Tty { rows, cols });
        let env = request.env.get_or_insert_default();
        env.entry("TERM".into()).or_insert_with(|| std::env::var("TERM").ok());
    }
    request
}

fn report(outcome: &Outcome) -> ExitCode {
    for (happened, meaning) in [
        (outcome.truncated, "the output was truncated: some of it is lost"),
        (outcome.timed_out, "the command timed out, and was killed"),
        (outcome.out_of_memory, "the command ran out of memory, and was killed"),
    ] {
        if happened {
            notice(meaning);
        }
    }
    match outcome.exceeded {
        Some(Resource::Processes) => {
            notice("the command started too many processes, and was killed")
        }
        Some(Resource::Output) => notice("the command wrote too much output, and was killed"),
        Some(Resource::Disk) => notice("the sandbox's disk is full"),
        _ => {}
    }
    if let Some(cause) = &outcome.guest_failure {
        notice(format_args!("the guest failed: {cause}"));
    }
    if outcome.rolled_back {
        notice("rolled back");
    }
    u8::try_from(outcome.exit_code).unwrap_or(u8::MAX).into()
}
