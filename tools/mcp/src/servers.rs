//! The tools for programs that keep running.

use anyhow::Result;
use coppice_api::{AttachRequest, ErrorKind, ExecRequest, SignalRequest, WaitRequest, routes};
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::report::Report;
use crate::run::milliseconds;
use crate::session::Job;
use crate::tool::{Effect, Tool, say};

/// Start a bash command that keeps running, such as a web server or a long build, under a name. If
/// one has that name already, it is stopped first, so this restarts it too, with a new log. Read its output with
/// `logs`. Checkpoints and forks have it running as well. To stop it, `run` pkill.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StartServer {
    /// Such as "web".
    name: String,
    /// The command, with no `&` and no redirection of its output.
    command: String,
    /// Wait until it listens on this TCP port. If it ends first, you get the end of its output.
    #[schemars(range(min = 1, max = 65535))]
    port: Option<u16>,
    /// How long to wait for that. Default: 30.
    timeout_seconds: Option<f64>,
    /// The folder to run it in.
    cwd: Option<String>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for StartServer {
    const NAME: &str = "start_server";
    const EFFECT: Effect = Effect::Runs;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let name = self.name;
        let timeout_ms = self.timeout_seconds.map(|limit| milliseconds(Some(limit))).transpose()?;
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let processes = client.call(routes::LIST_PROCESSES.at([&id]), &())?.processes;
        let is_running = processes.iter().any(|it| it.running && it.name.as_ref() == Some(&name));
        if is_running {
            client.call(routes::SIGNAL_PROCESS.at([&id, &name]), &KILL)?;
            // Its port is free only once it has ended.
            client.call(routes::ATTACH.at([&id, &name]), &TO_ITS_END)?;
            client.call(routes::REMOVE_PROCESS.at([&id, &name]), &())?;
        }
        let request = ExecRequest {
            command: Some(self.command),
            name: Some(name.clone()),
            cwd: self.cwd,
            // Or Python's `print` would reach the log only in blocks.
            env: Some([("PYTHONUNBUFFERED".into(), Some("1".into()))].into()),
            ..ExecRequest::default()
        };
        client.call(routes::START_PROCESS.at([&id]), &request)?;
        let started = format!("{} \"{name}\"", if is_running { "Restarted" } else { "Started" });
        let Some(port) = self.port else { return say(format!("{started}.")) };
        let wait = WaitRequest { timeout_ms, process: Some(name.clone()) };
        client.call(routes::WAIT_FOR_PORT.at([&id, &port.to_string()]), &wait)?;
        say(format!("{started}, and port {port} is open."))
    }
}

const KILL: SignalRequest = SignalRequest { signal: Some(9) };
/// It passes over all output.
const TO_ITS_END: AttachRequest = AttachRequest {
    stdout_offset: Some(u64::MAX),
    stderr_offset: Some(u64::MAX),
    stdin: None,
    timeout_ms: Some(30_000),
    encoding: None,
};

/// Read what a program from `start_server` has printed, and whether it still runs. After a rollback,
/// what it printed in the abandoned time is still here, marked as undone, so you can see what went wrong.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Logs {
    /// The name that it was started under.
    name: String,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for Logs {
    const NAME: &str = "logs";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let logs = match client.call(routes::READ_LOGS.at([&id, &self.name]), &()) {
            Err(error) if error.is(ErrorKind::NotFound) => {
                let processes = client.call(routes::LIST_PROCESSES.at([&id]), &())?.processes;
                let names: Vec<_> = processes.into_iter().filter_map(|it| it.name).collect();
                anyhow::bail!("nothing was started as {:?}. There are: {names:?}", self.name)
            }
            logs => logs?,
        };
        let mut report = Report::new(job, self.sandbox.as_deref());
        report.section(None, &logs.stdout);
        report.section(Some("stderr"), &logs.stderr);
        report.note(&match logs.process {
            Some(process) if process.running => "it is running".into(),
            Some(process) => format!("it exited with {}", process.exit_code.unwrap_or_default()),
            None => "it is not running: the sandbox has gone back to before its start".into(),
        });
        report.section(Some("undone by a rollback: stdout"), &logs.undone_stdout);
        report.section(Some("undone by a rollback: stderr"), &logs.undone_stderr);
        say(report.into_text())
    }
}
