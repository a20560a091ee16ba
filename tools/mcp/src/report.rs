//! How a call went, in words. What is ours and not the program's stands in brackets.

use anyhow::Result;
use coppice_api::{ExecRequest, FileQuery, Outcome, routes};
use coppice_client::Event;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::json;

use crate::clip::{self, Clip, WHOLE, as_on_screen};
use crate::session::Job;
use crate::workspace::random_name;

pub struct Report<'a> {
    job: &'a Job,
    sandbox: Option<&'a str>,
    lines: Vec<String>,
}

impl<'a> Report<'a> {
    pub fn new(job: &'a Job, sandbox: Option<&'a str>) -> Self {
        Self { job, sandbox, lines: Vec::new() }
    }

    /// Runs a call, and adds its output.
    pub fn run(&mut self, request: &ExecRequest) -> Result<Outcome> {
        let (client, id) = self.job.connect(self.sandbox)?;
        // Streamed, since a plain reply keeps only the start of a long output.
        let mut call = client.open(routes::EXEC.at([&id]), request)?;
        let mut stdout = Clip::default();
        let mut stderr = Clip::default();
        let outcome = loop {
            match call.receive()? {
                Event::Stdout(bytes) => stdout.push(&bytes),
                Event::Stderr(bytes) => stderr.push(&bytes),
                Event::End(outcome) => break outcome,
            }
        };
        self.add_output(None, &stdout);
        self.add_output(Some("stderr"), &stderr);
        Ok(outcome)
    }

    /// Adds what a program has printed, if anything.
    pub fn section(&mut self, title: Option<&str>, output: &str) {
        self.add_output(title, &Clip::of(output));
    }

    /// Adds text in which every byte counts.
    pub fn verbatim(&mut self, text: &[u8]) {
        let clip = Clip::of(text);
        self.lines.push(clip.to_text());
        clip.if_cut().into_iter().for_each(|whole| self.save(whole, whole.len()));
    }

    pub fn note(&mut self, note: &str) {
        self.lines.push(format!("[{note}]"));
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn into_text(self) -> String {
        self.lines.join("\n")
    }

    pub fn finish(mut self, outcome: &Outcome, images: Vec<ContentBlock>) -> CallToolResult {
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
        if self.is_empty() && images.is_empty() {
            self.note("no output");
        }
        let text = (!self.is_empty()).then(|| ContentBlock::text(self.into_text()));
        let content = text.into_iter().chain(images).collect();
        if outcome.ok { CallToolResult::success(content) } else { CallToolResult::error(content) }
    }

    fn add_output(&mut self, title: Option<&str>, output: &Clip) {
        let text = as_on_screen(&output.to_text());
        if !text.is_empty() {
            self.lines.extend(title.map(|title| format!("[{title}]")));
            self.lines.push(text.strip_suffix('\n').unwrap_or(&text).into());
        }
        if let Some(whole) = output.if_cut() {
            self.save(as_on_screen(&String::from_utf8_lossy(whole)).as_bytes(), whole.len());
        }
    }

    /// In the sandbox, since a server over HTTP keeps nothing, and there every tool can get at it.
    fn save(&mut self, text: &[u8], original_len: usize) {
        let path = format!("/tmp/{}.txt", random_name("output"));
        let query = FileQuery { path: path.clone().into(), ..FileQuery::default() };
        let saved = self.job.connect(self.sandbox).and_then(|(mut client, id)| {
            Ok(client.upload(routes::WRITE_FILE.at([&id]).with_query(&query), text)?)
        });
        let part = match original_len {
            WHOLE => format!("the first {} MiB of it are", WHOLE >> 20),
            _ => "all of it is".into(),
        };
        self.note(&match saved {
            Ok(()) => format!("{part} in {path}, for `read_file` or `search`"),
            Err(error) => clip::text(&format!("what is left out could not be saved: {error:#}")),
        });
    }
}
