//! A guest's TCP ports. Init's own program connects to them, and waits for them.

use std::time::{Duration, Instant};

use coppice_api::{Error, ErrorKind, Result};
use coppice_protocol::{INIT, NOBODY_LISTENS};

use super::Sandbox;
use super::files::judge;
use super::stream::Stream;
use crate::sandbox::{Call, Outcome};

/// How long to wait for a port by default, before the tenant's time scale.
const WAIT: Duration = Duration::from_secs(30);
/// How much of each stream to quote of a server that has ended.
const LAST_WORDS: usize = 500;

impl Sandbox {
    /// Waits until something listens on a port of the guest. If the `process` with this id or name
    /// ends first, that is an error at once, which quotes the end of its output.
    pub fn await_port(
        &self,
        port: u16,
        limit: Option<Duration>,
        process: Option<&str>,
    ) -> Result<()> {
        let limit = limit.unwrap_or_else(|| self.inner.services().scaled(WAIT));
        let began = Instant::now();
        loop {
            let outcome = self.exec(&Call::argv([INIT, "listening", &port.to_string()]).apart())?;
            if outcome.exit_code != NOBODY_LISTENS {
                return judge(&outcome, &outcome.stderr);
            }
            process.map(|process| self.check_still_starting(process, port)).transpose()?;
            if began.elapsed() >= limit {
                let why = format_args!("nothing listens on port {port} after {limit:?}");
                return Err(ErrorKind::WrongState.because(why));
            }
        }
    }

    fn check_still_starting(&self, name: &str, port: u16) -> Result<()> {
        let process = self.find_process(name)?.ok_or_else(|| Error::missing("process", name))?;
        if process.running {
            return Ok(());
        }
        let last_words = self.logs(name)?.output.map(|output| {
            String::from_utf8_lossy(&output[output.len().saturating_sub(LAST_WORDS)..]).into_owned()
        });
        let code = process.exit_code.unwrap_or_default();
        let why = format!(
            "the process {name} exited with {code} before anything listened on port {port}\n{}",
            last_words.concat()
        );
        Err(ErrorKind::WrongState.because(why.trim_end()))
    }

    /// Connects to a port of the guest's `localhost`, waking the sandbox if need be. The stream's
    /// input and stdout are the connection's.
    ///
    /// It holds up no atomic call or suspend, and ends if either takes the guest from under it.
    pub fn connect(&self, port: u16) -> Result<Stream> {
        let mut call = Call::argv([INIT, "connect", &port.to_string()]).apart();
        call.interactive = true;
        call.holds_gate = false;
        self.stream_and(call, move |outcome: Outcome| match outcome.exit_code {
            NOBODY_LISTENS => Err(ErrorKind::NotFound
                .because(format_args!("nothing in the guest listens on port {port}"))),
            _ => Ok(outcome),
        })
    }
}
