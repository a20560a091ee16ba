//! Questions and answers over a guest's serial port.

use std::io::{Read, Write};
use std::process::{ChildStdin, ChildStdout};

use anyhow::{Context, Result, ensure};
use coppice_client::VmmProcess;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::bench::PATIENCE;

const LONGEST_ANSWER: usize = 1 << 20;

pub struct Console {
    input: ChildStdin,
    output: ChildStdout,
    /// What the guest prints after each answer.
    prompt: &'static str,
}

impl Console {
    pub fn new(process: &mut VmmProcess, prompt: &'static str) -> Result<Self> {
        Self::on(process.take_stdin(), process.take_stdout(), prompt)
    }

    pub fn on(
        input: Option<ChildStdin>,
        output: Option<ChildStdout>,
        prompt: &'static str,
    ) -> Result<Self> {
        Ok(Self {
            input: input.context("the console has no input")?,
            output: output.context("the console has no output")?,
            prompt,
        })
    }

    pub fn ask(&mut self, line: &str) -> Result<String> {
        let sent = self.input.write_all(format!("{line}\n").as_bytes());
        sent.context("cannot write to the console")?;
        self.answer()
    }

    /// What the guest prints up to its next prompt, trimmed.
    pub fn answer(&mut self) -> Result<String> {
        let mut text = String::new();
        let mut chunk = [0; 4096];
        let limit = Timespec::try_from(PATIENCE)?;
        loop {
            if let Some(answer) = text.strip_suffix(self.prompt) {
                return Ok(answer.trim().into());
            }
            let ready = poll(&mut [PollFd::new(&self.output, PollFlags::IN)], Some(&limit))?;
            ensure!(ready > 0, "the console went silent after {text:?}");
            let len = self.output.read(&mut chunk)?;
            ensure!(len > 0, "the console closed after {text:?}");
            ensure!(text.len() < LONGEST_ANSWER, "the console shows no prompt");
            text += &String::from_utf8_lossy(&chunk[..len]);
        }
    }
}
