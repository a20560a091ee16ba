//! Connections to a guest's TCP ports. Init's own program makes them, as a streaming call.

use coppice_api::{ErrorKind, Result};
use coppice_protocol::{INIT, NOBODY_LISTENS};

use super::Sandbox;
use super::stream::Stream;
use crate::sandbox::{Call, Outcome};

impl Sandbox {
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
