//! The tools that run something.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_api::{CallLimits, CodeOutcome, CodeRequest, ExecRequest, Outcome, routes};
use coppice_client::Event;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::json;

use crate::clip::{self, Clip};
use crate::session::Job;
use crate::tool::{Effect, Tool};

const DEFAULT_SECONDS: f64 = 300.0;
const MAX_SECONDS: f64 = 86_400.0;
/// A streaming call has no limit of its own, and `yes` should not take its whole time.
const MAX_OUTPUT: u64 = 256 << 20;
const MAX_FIGURES: usize = 8;

/// Run a bash command in a sandbox, and get its output and exit code. Each call is a new shell
/// with no terminal, so `cd` and variables do not carry over. Files do, and so do programs started
/// with `&`: send their output to a file. Long output loses its middle.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// The command. It may be a script of many lines.
    command: String,
    /// If it exits non-zero or times out, undo all that it did: files, memory and processes. You
    /// still get its output. Default: false.
    atomic: Option<bool>,
    /// The folder to run it in.
    cwd: Option<String>,
    /// Its standard input. Default: empty.
    stdin: Option<String>,
    /// Kill it after this long. Default: 300.
    timeout_seconds: Option<f64>,
    /// Default: "main".
    sandbox: Option<String>,
}

impl Tool for Run {
    const NAME: &str = "run";
    const EFFECT: Effect = Effect::Runs;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let request = ExecRequest {
            command: Some(self.command),
            atomic: self.atomic,
            cwd: self.cwd,
            stdin: self.stdin,
            timeout_ms: Some(milliseconds(self.timeout_seconds)?),
            limits: Some(CallLimits { output_bytes: Some(MAX_OUTPUT), ..CallLimits::default() }),
            ..ExecRequest::default()
        };
        let (client, id) = job.connect(self.sandbox.as_deref())?;
        // Streamed, since a plain reply keeps only the start of a long output.
        let mut call = client.open(routes::EXEC.at([&id]), &request)?;
        let mut stdout = Clip::default();
        let mut stderr = Clip::default();
        let outcome = loop {
            match call.receive()? {
                Event::Stdout(bytes) => stdout.push(&bytes),
                Event::Stderr(bytes) => stderr.push(&bytes),
                Event::End(outcome) => break outcome,
            }
        };
        let mut report = Report::default();
        report.section(None, &stdout.into_text());
        report.section(Some("stderr"), &stderr.into_text());
        report.note(&format!("exit code {}", outcome.exit_code));
        Ok(report.finish(&outcome, Vec::new()))
    }
}

/// Run Python or JavaScript as a notebook cell. Variables, imports and functions stay for later
/// calls, and are part of checkpoints and forks. Returns what it printed, the value of its last
/// expression, any traceback, and matplotlib's figures as images.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    /// The source code.
    code: String,
    /// JavaScript runs in Node. Default: python.
    language: Option<Language>,
    /// If it raises or times out, undo all that it did, to variables and files alike. Default: false.
    atomic: Option<bool>,
    /// Interrupt it after this long. Default: 300.
    timeout_seconds: Option<f64>,
    /// Default: "main".
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Language {
    Python,
    #[serde(alias = "node")]
    JavaScript,
}

impl Tool for RunCode {
    const NAME: &str = "run_code";
    const EFFECT: Effect = Effect::Runs;

    fn call(self, job: &Job) -> Result<CallToolResult> {
        let language = self.language.map(|language| match language {
            Language::Python => coppice_api::Language::Python,
            Language::JavaScript => coppice_api::Language::Node,
        });
        let timeout_ms = Some(milliseconds(self.timeout_seconds)?);
        let request = CodeRequest { code: self.code, language, atomic: self.atomic, timeout_ms };
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let CodeOutcome { outcome, result } = client.call(routes::RUN_CODE.at([&id]), &request)?;
        let mut report = Report::default();
        report.section(None, &clip::text(&outcome.stdout));
        report.section(Some("stderr"), &clip::text(&outcome.stderr));
        report.section(Some("value"), &clip::text(&result.value.unwrap_or_default()));
        if let Some(error) = &result.error {
            let summary = format!("{}: {}", clip::text(&error.name), clip::text(&error.message));
            let traceback = Some(clip::text(&error.traceback)).filter(|text| !text.is_empty());
            report.section(Some("error"), &traceback.unwrap_or(summary));
        }
        let figures = result.figures;
        let decode = |figure: &String| clip::image(&BASE64_STANDARD.decode(figure).ok()?);
        let images: Vec<_> = figures.iter().filter_map(decode).take(MAX_FIGURES).collect();
        if let lost @ 1.. = figures.len() - images.len() {
            let largest = clip::MAX_IMAGE >> 20;
            report.note(&format!(
                "{lost} figures are left out: a call returns {MAX_FIGURES}, of up to {largest} MiB each"
            ));
        }
        Ok(report.finish(&outcome, images))
    }
}

fn milliseconds(seconds: Option<f64>) -> Result<u64> {
    let seconds = Some(seconds.unwrap_or(DEFAULT_SECONDS))
        .filter(|seconds| (0.001..=MAX_SECONDS).contains(seconds))
        .with_context(|| format!("timeout_seconds must be from 0.001 to {MAX_SECONDS}"))?;
    Ok(Duration::from_secs_f64(seconds).as_millis().max(1) as u64)
}

/// How a call went. What is ours and not the program's stands in brackets.
#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    fn section(&mut self, title: Option<&str>, text: &str) {
        if !text.is_empty() {
            self.0.extend(title.map(|title| format!("[{title}]")));
            self.0.push(text.strip_suffix('\n').unwrap_or(text).into());
        }
    }

    fn note(&mut self, note: &str) {
        self.0.push(format!("[{note}]"));
    }

    fn finish(mut self, outcome: &Outcome, images: Vec<ContentBlock>) -> CallToolResult {
        if outcome.timed_out {
            self.note("it timed out");
        }
        if let Some(limit) = json!(outcome.exceeded).as_str() {
            self.note(&format!("it ran into the limit on {limit}"));
        }
        if outcome.truncated {
            self.note("there was more output, which is lost");
        }
        if let Some(cause) = &outcome.guest_failure {
            self.note(&format!("the machine failed: {}", clip::text(cause)));
        }
        if outcome.rolled_back {
            self.note("rolled back: the sandbox is as it was before this call");
        } else if outcome.guest_failure.is_some() {
            self.note("`rollback` revives it");
        }
        if self.0.is_empty() {
            self.note("no output");
        }
        let content = [ContentBlock::text(self.0.join("\n"))].into_iter().chain(images).collect();
        if outcome.exit_code == 0 && !outcome.rolled_back {
            CallToolResult::success(content)
        } else {
            CallToolResult::error(content)
        }
    }
}
