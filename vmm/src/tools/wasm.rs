//! The Wasm tier: one request to the guest's runner, whose reply is as hostile as the guest.

use std::time::Duration;

use coppice_api::{ErrorKind, Halt, Result, Tier};
use coppice_protocol::TIMED_OUT;
use coppice_wasm_wire::{Capability, End, Grants, Limits, Reply, Request, decode, encode};

use super::policy::{Tool, Wasm};
use super::{RUNNER, ToolOutcome, limit};
use crate::sandbox::{Call, Outcome};

/// How long after its time limit a call is taken from the runner, which should have ended it.
const GRACE: Duration = Duration::from_secs(2);
/// The most characters of the guest's that go into a message.
const MAX_QUOTE: usize = 1000;

// As a shell reports a command that was refused, was not found, aborted or was killed.
const REFUSED: i32 = 126;
const NOT_FOUND: i32 = 127;
const ABORTED: i32 = 134;
const KILLED: i32 = 137;

impl Wasm {
    pub fn call(
        &self,
        name: &str,
        tool: &Tool,
        input: Vec<u8>,
        timeout: Duration,
        time_scale: u32,
    ) -> Result<Call> {
        let request = Request {
            tool: name.into(),
            module: self.module.clone(),
            args: self.args.clone(),
            stateful: self.stateful,
            atomic: tool.atomic,
            limits: Limits {
                timeout_ms: timeout.as_millis() as u64,
                memory_bytes: tool.memory_mib << 20,
                output_bytes: tool.output_bytes,
                fuel: self.fuel,
            },
            grants: Grants {
                read: tool.read.clone(),
                write: tool.write.clone(),
                env: tool.env.clone(),
                http: self.http.clone(),
                precise_clocks: self.precise_clocks,
            },
            input,
        };
        let mut call = Call::service([RUNNER, "serve"]);
        call.stdin = Some(encode(&request).map_err(|why| ErrorKind::BadRequest.because(why))?);
        call.timeout = Some(timeout + GRACE * time_scale);
        call.succeeded = Some(|outcome| {
            decode::<Reply>(&outcome.stdout[..]).is_ok_and(|reply| reply.end == End::Exit(0))
        });
        Ok(call)
    }

    pub fn outcome(
        &self,
        tool: &Tool,
        outcome: Outcome,
        audit: impl FnOnce(Capability, &str),
    ) -> Result<ToolOutcome> {
        let reply = decode::<Reply>(&outcome.stdout[..]);
        let mut outcome = ToolOutcome::of(Tier::Wasm, tool, outcome);
        let Reply { end, stdout, stderr, committed } = match reply {
            Ok(reply) => reply,
            Err(_) if outcome.halted.is_some() => {
                return Ok(ToolOutcome { stdout: Vec::new(), ..outcome });
            }
            Err(_) if outcome.exit_code == NOT_FOUND => {
                return Err(ErrorKind::WrongState.because(
                    "this sandbox's image has no Wasm runner, which tools/quickstart leaves out: \
                     run tools/setup, then make a new sandbox",
                ));
            }
            Err(why) => {
                let code = outcome.exit_code;
                let said = String::from_utf8_lossy(&outcome.stderr);
                return Err(ErrorKind::GuestFailed.because(format_args!(
                    "the Wasm runner did not answer ({why}; exit code {code}) {}",
                    quote(said.trim())
                )));
            }
        };
        (outcome.exit_code, outcome.halted) = match end {
            End::Exit(code) => (code, None),
            End::Unusable(why) => return Err(ErrorKind::BadRequest.because(quote(&why))),
            End::Trap(why) => (ABORTED, Some((Halt::Trap, quote(&why)))),
            End::Denied(capability, target) => {
                audit(capability, &target);
                let act = match capability {
                    Capability::Read => "read",
                    Capability::Write => "write",
                    Capability::Http => "reach",
                    Capability::Socket => "use sockets, for",
                };
                let why = format!("the policy does not let the tool {act} {}", quote(&target));
                (REFUSED, Some((Halt::Denied, why)))
            }
            End::TimedOut => (TIMED_OUT, Some(limit(Halt::Timeout, tool))),
            End::OutOfFuel => (TIMED_OUT, Some(limit(Halt::Fuel, tool))),
            End::OutOfMemory => (KILLED, Some(limit(Halt::Memory, tool))),
            End::TooMuchOutput => (KILLED, Some(limit(Halt::Output, tool))),
        };
        outcome.rolled_back |= self.stateful && committed.is_none();
        Ok(ToolOutcome { stdout, stderr, ..outcome })
    }
}

/// Text of the guest's, on one line and without a terminal's escapes.
fn quote(text: &str) -> String {
    text.chars().take(MAX_QUOTE).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
