//! The routes that run something in a sandbox: calls, background processes, cells and tools.

use std::time::Duration;

use coppice_api::{
    AttachRequest, CodeOutcome, CodeRequest, Encoding, Error, ExecRequest, Halt, Outcome,
    Processes, Result, SignalRequest, Started, ToolOutcome, ToolQuery, bad_request,
};
use coppice_vmm::{Call, Cell, Dispatcher, Sandbox, Size, ToolCall};

use super::sandboxes::variables;

pub fn exec(sandbox: &Sandbox, request: ExecRequest) -> Result<Outcome> {
    let encoding = request.encoding.unwrap_or_default();
    let call = call_of(request)?;
    if call.interactive {
        return Err(bad_request("interactive needs a streaming call or a background process"));
    }
    Ok(reply(sandbox.exec(&call)?, encoding))
}

pub fn attach(sandbox: &Sandbox, process: &str, request: AttachRequest) -> Result<Outcome> {
    let encoding = request.encoding.unwrap_or_default();
    Ok(reply(sandbox.exec(&attachment_of(process, request)?)?, encoding))
}

pub fn spawn(sandbox: &Sandbox, request: ExecRequest) -> Result<Started> {
    Ok(Started { id: sandbox.spawn(&call_of(request)?)? })
}

pub fn processes(sandbox: &Sandbox) -> Result<Processes> {
    Ok(Processes { processes: sandbox.processes()?.into_iter().map(Into::into).collect() })
}

pub fn signal(sandbox: &Sandbox, process: &str, request: SignalRequest) -> Result<()> {
    sandbox.signal(process_id(process)?, request.signal.unwrap_or(libc::SIGTERM as u8))
}

pub fn run_code(sandbox: &Sandbox, request: CodeRequest) -> Result<CodeOutcome> {
    let mut cell = Cell::new(request.language.unwrap_or_default(), request.code);
    cell.timeout = request.timeout_ms.map(Duration::from_millis);
    cell.atomic = request.atomic.unwrap_or_default();
    let (outcome, result) = sandbox.run_cell(&cell)?;
    Ok(CodeOutcome { outcome: reply(outcome, Encoding::Utf8), result })
}

pub fn tool(
    tools: &Dispatcher,
    sandbox: &Sandbox,
    name: &str,
    ToolQuery { fork, encoding }: ToolQuery,
    input: &[u8],
) -> Result<ToolOutcome> {
    let mut call = ToolCall::new(name, input);
    call.fork = fork;
    let outcome = tools.call(sandbox, call)?;
    let (halted, message) = outcome.halted.unzip();
    Ok(ToolOutcome {
        tier: outcome.tier,
        exit_code: outcome.exit_code,
        stdout: encoding.encode(&outcome.stdout),
        stderr: encoding.encode(&outcome.stderr),
        halted,
        message,
        timed_out: halted == Some(Halt::Timeout),
        rolled_back: outcome.rolled_back,
    })
}

pub fn call_of(request: ExecRequest) -> Result<Call> {
    let mut call = match (request.argv, request.command) {
        (Some(argv), None) => Call::argv(argv),
        (None, Some(command)) => Call::shell(command),
        _ => return Err(bad_request("give one of argv and command")),
    };
    call.stdin = input(request.stdin, request.encoding)?;
    call.interactive = request.interactive.unwrap_or_default();
    call.terminal =
        request.tty.map(|tty| Size { rows: tty.rows.unwrap_or(24), cols: tty.cols.unwrap_or(80) });
    call.env = variables(request.env);
    call.cwd = request.cwd;
    call.user = request.user;
    call.timeout = request.timeout_ms.map(Duration::from_millis);
    call.limits = request.limits.unwrap_or_default();
    call.atomic = request.atomic.unwrap_or_default();
    Ok(call)
}

pub fn attachment_of(process: &str, request: AttachRequest) -> Result<Call> {
    let offsets = [request.stdout_offset, request.stderr_offset].map(Option::unwrap_or_default);
    let mut call = Call::attach(process_id(process)?, offsets);
    call.stdin = input(request.stdin, request.encoding)?;
    call.timeout = request.timeout_ms.map(Duration::from_millis);
    Ok(call)
}

pub fn reply(outcome: coppice_vmm::Outcome, encoding: Encoding) -> Outcome {
    Outcome {
        exit_code: outcome.exit_code,
        stdout: encoding.encode(&outcome.stdout),
        stderr: encoding.encode(&outcome.stderr),
        truncated: outcome.truncated,
        timed_out: outcome.timed_out,
        out_of_memory: outcome.out_of_memory,
        exceeded: outcome.exceeded,
        guest_failure: outcome.guest_failure,
        rolled_back: outcome.rolled_back,
        pages: outcome.pages,
        stdout_offset: outcome.offsets.map(|[stdout, _]| stdout),
        stderr_offset: outcome.offsets.map(|[_, stderr]| stderr),
    }
}

pub fn process_id(text: &str) -> Result<u64> {
    text.parse().map_err(|_| Error::missing("process", text))
}

fn input(text: Option<String>, encoding: Option<Encoding>) -> Result<Option<Vec<u8>>> {
    let decoded = text.map(|text| encoding.unwrap_or_default().decode(&text)).transpose();
    decoded.map_err(|error| bad_request(format_args!("stdin is not base64: {error}")))
}
