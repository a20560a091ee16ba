//! The routes that run something in a sandbox: calls, background processes and cells.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_vmm::{Call, CallLimits, Cell, ErrorKind, Language, Outcome, Sandbox, Size};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Request, Response, Result, bad, body, json, no_route};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Exec {
    argv: Option<Vec<String>>,
    command: Option<String>,
    stdin: Option<String>,
    interactive: Option<bool>,
    tty: Option<Tty>,
    env: Option<BTreeMap<String, Option<String>>>,
    cwd: Option<String>,
    user: Option<String>,
    timeout_ms: Option<u64>,
    limits: Option<CallLimits>,
    atomic: Option<bool>,
    encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tty {
    rows: Option<u16>,
    cols: Option<u16>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Attach {
    stdout_offset: Option<u64>,
    stderr_offset: Option<u64>,
    stdin: Option<String>,
    timeout_ms: Option<u64>,
    encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Signal {
    signal: Option<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Code {
    language: Option<Language>,
    code: String,
    timeout_ms: Option<u64>,
    atomic: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Utf8,
    Base64,
}

/// Serves what follows a sandbox's id in `path`.
pub fn serve(
    sandbox: &Sandbox,
    request: &Request,
    path: &[&str],
    hung_up: &dyn Fn() -> bool,
) -> Result {
    match (request.method.as_str(), path) {
        ("POST", ["exec"] | ["processes", _, "attach"]) => {
            let (call, encoding) = call(request, path)?;
            if call.interactive && path == ["exec"] {
                return Err(bad("interactive needs a streaming call or a background process"));
            }
            json(&reply(&sandbox.exec_unless(&call, hung_up)?, encoding))
        }
        ("POST", ["code"]) => code(sandbox, body(request)?, hung_up),
        ("POST", ["processes"]) => {
            json(&json!({"id": sandbox.spawn(&call(request, path)?.0, hung_up)?}))
        }
        ("GET", ["processes"]) => json(&json!({"processes": sandbox.processes(hung_up)?})),
        ("POST", ["processes", id, "signal"]) => {
            let Signal { signal } = body(request)?;
            let signal = signal.unwrap_or(libc::SIGTERM as u8);
            sandbox.signal(process(id)?, signal, hung_up).map(|()| Response::empty())
        }
        ("DELETE", ["processes", id]) => {
            sandbox.remove_process(process(id)?, hung_up).map(|()| Response::empty())
        }
        _ => Err(no_route(request)),
    }
}

/// The call that a request describes.
pub fn call(request: &Request, path: &[&str]) -> Result<(Call, Encoding)> {
    if let ["processes", id, "attach"] = path {
        let Attach { stdout_offset, stderr_offset, stdin, timeout_ms, encoding } = body(request)?;
        let encoding = encoding.unwrap_or_default();
        let mut call =
            Call::attach_from(process(id)?, stdout_offset.unwrap_or(0), stderr_offset.unwrap_or(0));
        call.stdin = stdin.map(|text| encoding.decode(text)).transpose()?;
        call.timeout = timeout_ms.map(Duration::from_millis);
        return Ok((call, encoding));
    }
    let exec: Exec = body(request)?;
    let mut call = match (exec.argv, exec.command) {
        (Some(argv), None) => Call::argv(argv),
        (None, Some(command)) => Call::shell(command),
        _ => return Err(bad("give one of argv and command")),
    };
    let encoding = exec.encoding.unwrap_or_default();
    call.stdin = exec.stdin.map(|text| encoding.decode(text)).transpose()?;
    call.interactive = exec.interactive.unwrap_or_default();
    call.terminal =
        exec.tty.map(|tty| Size { rows: tty.rows.unwrap_or(24), cols: tty.cols.unwrap_or(80) });
    call.env =
        exec.env.into_iter().flatten().filter_map(|(name, value)| Some((name, value?))).collect();
    (call.cwd, call.user) = (exec.cwd, exec.user);
    call.timeout = exec.timeout_ms.map(Duration::from_millis);
    call.limits = exec.limits.unwrap_or_default();
    call.atomic = exec.atomic.unwrap_or_default();
    Ok((call, encoding))
}

pub fn reply(outcome: &Outcome, encoding: Encoding) -> Value {
    let mut reply = json!({
        "exit_code": outcome.exit_code,
        "stdout": encoding.encode(&outcome.stdout),
        "stderr": encoding.encode(&outcome.stderr),
        "truncated": outcome.truncated,
        "timed_out": outcome.timed_out,
        "out_of_memory": outcome.out_of_memory,
        "exceeded": outcome.exceeded,
        "guest_failure": outcome.guest_failure,
        "rolled_back": outcome.rolled_back,
        "pages": outcome.pages,
    });
    if let Some([stdout, stderr]) = outcome.offsets {
        reply["stdout_offset"] = stdout.into();
        reply["stderr_offset"] = stderr.into();
    }
    reply
}

fn code(sandbox: &Sandbox, code: Code, hung_up: &dyn Fn() -> bool) -> Result {
    let mut cell = Cell::new(code.language.unwrap_or_default(), code.code);
    cell.timeout = code.timeout_ms.map(Duration::from_millis);
    cell.atomic = code.atomic.unwrap_or_default();
    let (outcome, result) = sandbox.run_cell(&cell, hung_up)?;
    let mut reply = reply(&outcome, Encoding::Utf8);
    reply["value"] = result.value.into();
    reply["error"] = json!(result.error);
    reply["figures"] = result.figures.into();
    json(&reply)
}

fn process(id: &str) -> Result<u64> {
    id.parse().map_err(|_| ErrorKind::NotFound.because(format_args!("there is no process {id:?}")))
}

impl Encoding {
    fn decode(self, text: String) -> Result<Vec<u8>> {
        match self {
            Self::Utf8 => Ok(text.into()),
            Self::Base64 => BASE64_STANDARD
                .decode(text)
                .map_err(|error| bad(format_args!("stdin is not base64: {error}"))),
        }
    }

    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }
}
