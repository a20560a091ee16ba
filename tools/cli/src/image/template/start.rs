//! The end of a template's build: its settings, its start command, and the wait until that is ready.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coppice_api::{ErrorKind, ExecRequest, WaitRequest, routes};
use coppice_client::Client;

use super::steps::in_shell;
use super::{ENVD, Settings};
use crate::output::notice;

const READY_LIMIT: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_millis(500);
/// How much of a command's output an error quotes.
const LAST_WORDS: usize = 1000;
/// What E2B's `wait_for_port` has around the port, now and in earlier releases. Few images have `ss`.
const PORT_CHECKS: [(&str, &str); 2] =
    [(r#"[ -n "$(ss -Htuln sport = :"#, r#")" ]"#), ("ss -tuln | grep :", "")];

/// Returns the output of one of `coppice-envd`'s commands.
pub fn envd(client: &mut Client, sandbox: &str, command: &str, input: &str) -> Result<String> {
    let request = ExecRequest {
        argv: Some(vec![ENVD.into(), command.into()]),
        stdin: Some(input.into()),
        user: Some("0".into()),
        cwd: Some("/".into()),
        ..ExecRequest::default()
    };
    let outcome = client.call(routes::EXEC.at([sandbox]), &request)?;
    ensure!(outcome.exit_code == 0, "{}", end_of(&outcome.guest_failure.unwrap_or(outcome.stderr)));
    Ok(outcome.stdout)
}

/// Leaves the sandbox as the template's sandboxes are to find it.
pub fn settle(mut client: Client, sandbox: &str, settings: &Settings) -> Result<()> {
    envd(&mut client, sandbox, "define", &serde_json::to_string(settings)?)?;
    let mut starter = Starter { client, sandbox, settings, process: None };
    if let Some(command) = &settings.start {
        notice(format_args!("starting: {command}"));
        starter.start(command).context("cannot run the start command")?;
    }
    if let Some(command) = &settings.ready {
        notice(format_args!("waiting for: {command}"));
        starter.await_ready(command)?;
    }
    starter.check_start()
}

struct Starter<'a> {
    client: Client,
    sandbox: &'a str,
    settings: &'a Settings,
    /// The id of the start command.
    process: Option<String>,
}

impl Starter<'_> {
    fn start(&mut self, command: &str) -> Result<()> {
        let request = self.request(command);
        let started = self.client.call(routes::START_PROCESS.at([self.sandbox]), &request)?;
        self.process = Some(started.id.to_string());
        Ok(())
    }

    fn await_ready(&mut self, command: &str) -> Result<()> {
        let deadline = Instant::now() + READY_LIMIT;
        while let Some(why) = self.why_not_ready(command, deadline)? {
            self.check_start()?;
            thread::sleep(RETRY);
            ensure!(Instant::now() < deadline, "it was not ready after 10 minutes: {why}");
        }
        Ok(())
    }

    fn why_not_ready(&mut self, command: &str, deadline: Instant) -> Result<Option<String>> {
        if let Some(port) = awaited_port(command) {
            let request = WaitRequest { timeout_ms: Some(1000), process: None };
            let target = routes::WAIT_FOR_PORT.at([self.sandbox, &port.to_string()]);
            return match self.client.call(target, &request) {
                Ok(()) => Ok(None),
                Err(error) if error.is(ErrorKind::WrongState) => Ok(Some(error.to_string())),
                Err(error) => Err(error.into()),
            };
        }
        let left = deadline.saturating_duration_since(Instant::now()).max(RETRY);
        let timeout_ms = Some(left.as_millis().try_into()?);
        let request = ExecRequest { timeout_ms, ..self.request(command) };
        let outcome = self.client.call(routes::EXEC.at([self.sandbox]), &request)?;
        let code = outcome.exit_code;
        let why = || format!("the command exited with status {code}: {}", end_of(&outcome.stderr));
        Ok((code != 0).then(why))
    }

    /// One that has succeeded may have left a daemon.
    fn check_start(&mut self) -> Result<()> {
        let Some(process) = &self.process else { return Ok(()) };
        let logs = self.client.call(routes::READ_LOGS.at([self.sandbox, process]), &())?;
        match logs.process.and_then(|process| process.exit_code) {
            None | Some(0) => Ok(()),
            Some(code) => {
                let output = logs.stdout + &logs.stderr;
                bail!("the start command exited with status {code}: {}", end_of(&output))
            }
        }
    }

    fn request(&self, command: &str) -> ExecRequest {
        let env = self.settings.env.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
        ExecRequest {
            argv: Some(in_shell(command)),
            env: Some(env.collect()),
            cwd: Some(self.settings.folder()),
            user: Some(self.settings.user.clone()),
            ..ExecRequest::default()
        }
    }
}

fn awaited_port(command: &str) -> Option<u16> {
    let port = |(before, after)| command.strip_prefix(before)?.strip_suffix(after)?.parse().ok();
    PORT_CHECKS.into_iter().find_map(port)
}

fn end_of(output: &str) -> &str {
    output[output.ceil_char_boundary(output.len().saturating_sub(LAST_WORDS))..].trim()
}
