//! A streaming call joined to our own streams, and to our terminal.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::thread;

use anyhow::{Context, Result};
use coppice_api::Outcome;
use coppice_client::{Event, Input, Stream};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::input::Stdin;
use crate::output::relay;

/// Returns the call's reply. If our stdout's reader leaves, the call gets `SIGPIPE`.
pub fn join(mut call: Stream, stdin: Option<Stdin>, tty: bool) -> Result<Outcome> {
    let raw = (tty && stdin.is_some() && io::stdin().is_terminal()).then(Raw::enter);
    let raw = raw.transpose().context("cannot set up the terminal")?;
    if tty {
        let modes = raw.as_ref().map(|raw| raw.0.clone());
        watch_terminal(call.input(), modes).context("cannot handle signals")?;
    }
    if let Some(stdin) = stdin {
        stdin.feed(call.input())?;
    }
    let mut read_on = true;
    loop {
        match call.receive()? {
            Event::Stdout(bytes) if read_on => match pass_on(&bytes) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    read_on = false;
                    // It may have to queue behind input, which moves only while we take output.
                    let input = call.input();
                    thread::Builder::new().spawn(move || input.signal(SIGPIPE as u8))?;
                }
                written => written.context("cannot write the command's output")?,
            },
            Event::Stdout(_) => {}
            Event::Stderr(bytes) => relay(io::stderr(), &bytes)?,
            Event::End(reply) => return Ok(reply),
        }
    }
}

/// Our terminal's rows and columns.
pub fn size() -> Option<(u16, u16)> {
    let size = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())).ok()?;
    (size.ws_row > 0).then_some((size.ws_row, size.ws_col))
}

/// Writes to our stdout at once.
pub fn pass_on(bytes: &[u8]) -> io::Result<()> {
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
}

/// Passes on changes of size, and puts the terminal's `modes` back if a signal ends us.
fn watch_terminal(input: Input, modes: Option<Termios>) -> io::Result<()> {
    let fatal = modes.iter().flat_map(|_| [SIGHUP, SIGINT, SIGTERM]);
    let mut signals = Signals::new(fatal.chain([SIGWINCH]))?;
    thread::Builder::new().spawn(move || {
        for signal in [SIGWINCH].into_iter().chain(signals.forever()) {
            if signal == SIGWINCH {
                let _ = size().map(|(rows, cols)| input.resize(rows, cols));
                continue;
            }
            drop(modes.clone().map(Raw));
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(())
}

/// Our terminal hands over every key as it is, until this is dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
