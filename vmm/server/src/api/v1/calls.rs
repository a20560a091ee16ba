//! The routes that run something in a sandbox: calls, background processes, cells and tools.

use std::num::NonZeroU16;
use std::time::Duration;

use coppice_api::{
    AttachRequest, CellResult, CodeOutcome, CodeRequest, Encoding, ExecRequest, Halt, Logs,
    LogsQuery, Outcome, Processes, Result, SignalRequest, Started, ToolOutcome, ToolQuery,
    WaitRequest, bad_request,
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
    Ok(reply(sandbox.exec(&attachment_of(sandbox, process, request)?)?, encoding))
}

pub fn spawn(sandbox: &Sandbox, request: ExecRequest) -> Result<Started> {
    Ok(Started { id: sandbox.spawn(&call_of(request)?)? })
}

pub fn processes(sandbox: &Sandbox) -> Result<Processes> {
    Ok(Processes { processes: sandbox.processes()?.into_iter().map(Into::into).collect() })
}

pub fn signal(sandbox: &Sandbox, process: &str, request: SignalRequest) -> Result<()> {
    sandbox.signal(sandbox.process_id(process)?, request.signal.unwrap_or(libc::SIGTERM as u8))
}

pub fn logs(sandbox: &Sandbox, process: &str, LogsQuery { encoding }: LogsQuery) -> Result<Logs> {
    let logs = sandbox.logs(process)?;
    let [stdout, stderr] = logs.output.map(|bytes| encoding.encode(&bytes));
    let [undone_stdout, undone_stderr] = logs.undone.map(|bytes| encoding.encode(&bytes));
    Ok(Logs {
        process: logs.process.map(Into::into),
        stdout,
        stderr,
        truncated: logs.truncated,
        stdout_offset: logs.offsets[0],
        stderr_offset: logs.offsets[1],
        undone_stdout,
        undone_stderr,
    })
}

pub fn await_port(sandbox: &Sandbox, port: &str, request: WaitRequest) -> Result<()> {
    let limit = request.timeout_ms.map(Duration::from_millis);
    sandbox.await_port(port_number(port)?, limit, request.process.as_deref())
}

pub fn run_code(sandbox: &Sandbox, request: CodeRequest) -> Result<CodeOutcome> {
    sandbox.run_cell(&cell_of(request)).map(cell_reply)
}

pub fn cell_of(request: CodeRequest) -> Cell {
    let mut cell = Cell::new(request.language.unwrap_or_default(), request.code);
    cell.timeout = request.timeout_ms.map(Duration::from_millis);
    cell.atomic = request.atomic.unwrap_or_default();
    cell.count_pages = request.count_pages.unwrap_or(true);
    cell
}

pub fn cell_reply((outcome, result): (coppice_vmm::Outcome, CellResult)) -> CodeOutcome {
    let mut outcome = reply(outcome, Encoding::Utf8);
    outcome.ok &= result.error.is_none();
    CodeOutcome { outcome, result }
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
    call.ok_exit_codes = request.ok_exit_codes.unwrap_or_default();
    call.name = request.name;
    call.count_pages = request.count_pages.unwrap_or(true);
    Ok(call)
}

pub fn attachment_of(sandbox: &Sandbox, process: &str, request: AttachRequest) -> Result<Call> {
    let offsets = [request.stdout_offset, request.stderr_offset].map(Option::unwrap_or_default);
    let mut call = Call::attach(sandbox.process_id(process)?, offsets);
    call.stdin = input(request.stdin, request.encoding)?;
    call.timeout = request.timeout_ms.map(Duration::from_millis);
    Ok(call)
}

pub fn reply(outcome: coppice_vmm::Outcome, encoding: Encoding) -> Outcome {
    Outcome {
        ok: outcome.success(),
        stopped: outcome.stopped,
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

pub fn port_number(text: &str) -> Result<u16> {
    let wrong = |_| bad_request(format_args!("a port is 1 to 65535, not {text:?}"));
    text.parse().map(NonZeroU16::get).map_err(wrong)
}

fn input(text: Option<String>, encoding: Option<Encoding>) -> Result<Option<Vec<u8>>> {
    let decoded = text.map(|text| encoding.unwrap_or_default().decode(&text)).transpose();
    decoded.map_err(|error| bad_request(format_args!("stdin is not base64: {error}")))
}
