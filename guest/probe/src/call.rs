//! A request in progress, whichever way it came.

use core::fmt;

use coppice_probe::wire::Reply;

use crate::buffer::Buffer;
use crate::channel::Channel;
use crate::serial;

/// Why a request ends early.
pub enum Stop {
    Exit(u8),
    Error(&'static str),
    UnknownCommand,
    Killed,
}

impl From<&'static str> for Stop {
    fn from(why: &'static str) -> Self {
        Self::Error(why)
    }
}

pub struct Call<'a> {
    pub channel: Option<&'a mut Channel>,
    on_serial: bool,
    output: Buffer<256>,
}

impl<'a> Call<'a> {
    pub fn new(channel: Option<&'a mut Channel>, on_serial: bool) -> Self {
        Self { channel, on_serial, output: Buffer::new() }
    }

    /// Writes a line of output.
    pub fn say(&mut self, line: impl fmt::Display) {
        _ = fmt::write(self, format_args!("{line}\n"));
    }

    pub fn write(&mut self, bytes: &[u8]) {
        let mut rest = self.output.push(bytes);
        while !rest.is_empty() {
            self.send(None);
            rest = self.output.push(rest);
        }
    }

    /// Sends the output so far, and the exit code if there is one.
    pub fn send(&mut self, code: Option<u8>) {
        match &mut self.channel {
            Some(channel) if !self.on_serial => {
                if !self.output.is_empty() {
                    channel.reply(Reply::Stdout(&self.output));
                }
                if let Some(code) = code {
                    channel.reply(Reply::Exit(code));
                }
                channel.flush();
            }
            _ => serial::write(&self.output),
        }
        self.output.clear();
    }

    /// Lets a long command answer pings and be killed. It costs no exit unless something came.
    pub fn attend(&mut self) -> Result<(), Stop> {
        if let Some(channel) = &mut self.channel {
            channel.attend();
            if channel.was_killed() && !self.on_serial {
                return Err(Stop::Killed);
            }
        }
        Ok(())
    }

    /// Whether another request waits for this one to end.
    pub fn has_successor(&self) -> bool {
        self.channel.as_deref().is_some_and(Channel::has_queued_call) || serial::has_input()
    }

    pub fn finish(mut self, outcome: Result<(), Stop>) {
        let (code, error) = match outcome {
            Ok(()) => (0, None),
            Err(Stop::Exit(code)) => (code, None),
            Err(Stop::Error(why)) => (2, Some(why)),
            Err(Stop::UnknownCommand) => (127, Some("unknown command")),
            Err(Stop::Killed) => (137, None),
        };
        if let Some(why) = error {
            self.say(format_args!("error: {why}"));
        }
        self.send(Some(code));
    }
}

impl fmt::Write for Call<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write(text.as_bytes());
        Ok(())
    }
}
