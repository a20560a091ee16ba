//! Which failures are worth another try.

use std::io::{self, Read};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::console::Console;

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for a longer pause gets none: its refusal is reported.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A failure that may pass.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Transient {
    pub cause: String,
    /// What the registry asked for.
    pub pause: Option<Duration>,
}

impl Transient {
    pub fn within(error: &anyhow::Error) -> Option<&Self> {
        error.chain().find_map(|cause| match cause.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref()?.downcast_ref(),
            None => cause.downcast_ref(),
        })
    }
}

pub fn retrying<T>(console: Console, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for failures in 0..ATTEMPTS - 1 {
        let error = match attempt() {
            Ok(outcome) => return Ok(outcome),
            Err(error) => error,
        };
        let Some(transient) = Transient::within(&error) else {
            return Err(error);
        };
        let pause = transient.pause.unwrap_or(FIRST_PAUSE * (1 << failures));
        if pause > LONGEST_PAUSE {
            return Err(error.context(format!("try again in {} s", pause.as_secs())));
        }
        (console.notice)(&format!("{transient}: trying again in {} s", pause.as_secs_f64()));
        thread::sleep(pause);
    }
    attempt().map_err(|error| error.context(format!("gave up after {ATTEMPTS} tries")))
}

/// The body of a reply, whose breaks are [`Transient`] however they show.
pub struct Download<R> {
    pub body: R,
    /// How many more bytes there must be.
    pub owed: u64,
}

impl<R: Read> Read for Download<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let why = match self.body.read(buffer) {
            Ok(0) if self.owed > 0 && !buffer.is_empty() => format!("{} bytes short", self.owed),
            Ok(length) => {
                self.owed = self.owed.saturating_sub(length as u64);
                return Ok(length);
            }
            Err(error) => error.to_string(),
        };
        Err(io::Error::other(Transient {
            cause: format!("the reply was cut ({why})"),
            pause: None,
        }))
    }
}
