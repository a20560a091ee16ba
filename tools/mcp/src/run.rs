//! The tools that run something.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_api::{CallLimits, CellError, CodeOutcome, CodeRequest, Display, ExecRequest, routes};
use rmcp::model::CallToolResult;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::clip;
use crate::report::Report;
use crate::session::Job;
use crate::tool::{Effect, Tool};

const DEFAULT_SECONDS: f64 = 300.0;
const MAX_SECONDS: f64 = 86_400.0;
/// A streaming call has no limit of its own, and `yes` should not take its whole time.
const MAX_OUTPUT: u64 = 256 << 20;
const MAX_FIGURES: usize = 8;

/// Run a bash command in a sandbox, and get its output and exit code. Each call is a new shell
/// with no terminal, so `cd` and variables do not carry over. Files do. For a program that is to
/// keep running, use `start_server`. Long output loses its middle, and is saved whole in a file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// The command. It may be a script of many lines.
    command: String,
    /// If it exits non-zero or times out, undo all that it did: files, memory and processes. You
    /// still get its output. Default: false.
    atomic: Option<bool>,
    /// Exit codes besides 0 that are no failure, such as [1] for grep or diff.
    ok_exit_codes: Option<Vec<u8>>,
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
            count_pages: Some(false),
            ok_exit_codes: self.ok_exit_codes,
            cwd: self.cwd,
            stdin: self.stdin,
            timeout_ms: Some(milliseconds(self.timeout_seconds)?),
            limits: Some(CallLimits { output_bytes: Some(MAX_OUTPUT), ..CallLimits::default() }),
            ..ExecRequest::default()
        };
        let mut report = Report::new(job, self.sandbox.as_deref());
        let outcome = report.run(&request)?;
        report.note(&format!("exit code {}", outcome.exit_code));
        Ok(report.finish(&outcome, Vec::new()))
    }
}

/// Run Python or JavaScript as a notebook cell. Variables, imports and functions stay for later
/// calls, and are part of checkpoints and forks. Returns what it printed and
/// displayed, the value of its last expression, any traceback, and figures as images. Python takes
/// `!command`, `%pip` and `%cd`.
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
        let request = CodeRequest {
            code: self.code,
            language,
            atomic: self.atomic,
            count_pages: Some(false),
            timeout_ms,
        };
        let (mut client, id) = job.connect(self.sandbox.as_deref())?;
        let CodeOutcome { outcome, result } = client.call(routes::RUN_CODE.at([&id]), &request)?;
        let mut report = Report::new(job, self.sandbox.as_deref());
        report.section(None, &outcome.stdout);
        report.section(Some("stderr"), &outcome.stderr);
        let texts: Vec<_> = result.displays.iter().filter_map(as_text).collect();
        report.section(Some("displayed"), &texts.join("\n"));
        report.section(Some("value"), &result.value.unwrap_or_default());
        if let Some(CellError { name, message, traceback }) = result.error {
            let told = if traceback.is_empty() { format!("{name}: {message}") } else { traceback };
            report.section(Some("error"), &told);
        }
        let mut figures = result.figures;
        let only_jpeg = result.displays.into_iter().filter(|display| display.png.is_none());
        figures.extend(only_jpeg.filter_map(|display| display.jpeg));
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

/// Unless it is a picture, or the cell's value, which are shown apart.
fn as_text(display: &Display) -> Option<&str> {
    let is_apart = display.main || display.png.is_some() || display.jpeg.is_some();
    // Such as `<IPython.core.display.HTML object>`.
    let says_nothing = |text: &&String| text.starts_with('<') && text.ends_with('>');
    let text = display.text.as_ref().filter(|text| !says_nothing(text));
    let richer = [&display.markdown, &display.json, &display.latex, &display.html, &display.text];
    text.or(richer.into_iter().flatten().next()).filter(|_| !is_apart).map(String::as_str)
}

pub fn milliseconds(seconds: Option<f64>) -> Result<u64> {
    let seconds = Some(seconds.unwrap_or(DEFAULT_SECONDS))
        .filter(|seconds| (0.001..=MAX_SECONDS).contains(seconds))
        .with_context(|| format!("timeout_seconds must be from 0.001 to {MAX_SECONDS}"))?;
    Ok(Duration::from_secs_f64(seconds).as_millis().max(1) as u64)
}
