//! The tools that run something.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::Event;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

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
        let body = json!({
            "command": self.command,
            "atomic": self.atomic,
            "cwd": self.cwd,
            "stdin": self.stdin,
            "timeout_ms": milliseconds(self.timeout_seconds)?,
            "limits": {"output_bytes": MAX_OUTPUT},
        });
        let (client, route) = job.connect(self.sandbox.as_deref())?;
        // Streamed, since a plain reply keeps only the start of a long output.
        let mut call = client.stream(&format!("{route}/exec"), &body)?;
        let (mut stdout, mut stderr) = (Clip::default(), Clip::default());
        let reply = loop {
            match call.receive()? {
                Event::Stdout(bytes) => stdout.push(&bytes),
                Event::Stderr(bytes) => stderr.push(&bytes),
                Event::End(reply) => break reply,
            }
        };
        let mut report = Report::default();
        report.section(None, &stdout.into_text());
        report.section(Some("stderr"), &stderr.into_text());
        report.note(&format!("exit code {}", reply["exit_code"]));
        Ok(report.finish(&reply, Vec::new()))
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

#[derive(Deserialize, Serialize, JsonSchema)]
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
        let body = json!({
            "code": self.code,
            "language": self.language,
            "atomic": self.atomic,
            "timeout_ms": milliseconds(self.timeout_seconds)?,
        });
        let (mut client, route) = job.connect(self.sandbox.as_deref())?;
        let reply = client.post(&format!("{route}/code"), &body)?;
        let text = |field: &Value| clip::text(field.as_str().unwrap_or_default());
        let mut report = Report::default();
        report.section(None, &text(&reply["stdout"]));
        report.section(Some("stderr"), &text(&reply["stderr"]));
        report.section(Some("value"), &text(&reply["value"]));
        if let error @ Value::Object(_) = &reply["error"] {
            let summary = format!("{}: {}", text(&error["name"]), text(&error["message"]));
            let traceback = Some(text(&error["traceback"])).filter(|text| !text.is_empty());
            report.section(Some("error"), &traceback.unwrap_or(summary));
        }
        let figures = reply["figures"].as_array().map(Vec::as_slice).unwrap_or_default();
        let decode = |figure: &Value| clip::image(&BASE64_STANDARD.decode(figure.as_str()?).ok()?);
        let images: Vec<_> = figures.iter().filter_map(decode).take(MAX_FIGURES).collect();
        if let lost @ 1.. = figures.len() - images.len() {
            let largest = clip::MAX_IMAGE >> 20;
            report.note(&format!(
                "{lost} figures are left out: a call returns {MAX_FIGURES}, of up to {largest} MiB each"
            ));
        }
        Ok(report.finish(&reply, images))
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

    fn finish(mut self, reply: &Value, images: Vec<ContentBlock>) -> CallToolResult {
        if reply["timed_out"] == true {
            self.note("it timed out");
        }
        if let Some(limit) = reply["exceeded"].as_str() {
            self.note(&format!("it ran into the limit on {limit}"));
        }
        if reply["truncated"] == true {
            self.note("there was more output, which is lost");
        }
        if let Some(cause) = reply["guest_failure"].as_str() {
            self.note(&format!("the machine failed: {}", clip::text(cause)));
        }
        if reply["rolled_back"] == true {
            self.note("rolled back: the sandbox is as it was before this call");
        } else if reply["guest_failure"].is_string() {
            self.note("`rollback` revives it");
        }
        if self.0.is_empty() {
            self.note("no output");
        }
        let content = [ContentBlock::text(self.0.join("\n"))].into_iter().chain(images).collect();
        if reply["exit_code"] == 0 && reply["rolled_back"] != true {
            CallToolResult::success(content)
        } else {
            CallToolResult::error(content)
        }
    }
}
