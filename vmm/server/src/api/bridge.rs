//! The bridge: shell commands for one sandbox, in the framing that existing dispatchers speak.
//!
//! A message is a little-endian `u32` length and then bincode 1, in which a number is little-endian
//! at its full width, and a string or a list of bytes follows its length as a `u64`.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use coppice_vmm::{Call, Outcome, Tenant};

use crate::connections::Connection;
use crate::hangups::{HalfClose, Hangups};
use crate::http::{BUSY, Share};
use crate::socket::Protocol;

const MAX_MESSAGE: u32 = 32 << 20;
/// The exit code of a request that was not run, as `coppice exec` has it.
const NOT_RUN: i32 = 125;

pub struct Bridge {
    pub tenant: Tenant,
    /// The id or name of the sandbox that runs its commands.
    pub sandbox: String,
    pub hangups: Arc<Hangups>,
}

impl Protocol for Bridge {
    fn converse(&self, connection: &mut Connection) -> io::Result<()> {
        let socket = connection.stream.clone();
        let mut stream = &*socket;
        loop {
            connection.rest();
            // The stream's timeout applies only inside a request.
            let mut length = [0; 4];
            match stream.read(&mut length[..1]).map_err(|error| error.kind()) {
                Ok(1) => stream.read_exact(&mut length[1..])?,
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => continue,
                _ => return Ok(()),
            }
            let length = u32::from_le_bytes(length);
            if length > MAX_MESSAGE {
                return stream.write_all(&refusal("the request is over the limit of 32 MiB"));
            }
            let Ok(_share) = Share::take(length as usize) else {
                return stream.write_all(&refusal(BUSY));
            };
            let mut message = Vec::new();
            if stream.take(length.into()).read_to_end(&mut message)? < length as usize {
                return stream.write_all(&refusal("the request is incomplete"));
            }
            if let Err(refusal) = connection.begin(false) {
                return stream.write_all(&refusal);
            }
            stream.write_all(&match parse(&message) {
                Some(call) => answer(self.run(&call, &socket)),
                None => refusal("the request is not bincode of two strings, bytes and a u32"),
            })?;
        }
    }

    fn refusal(why: &str) -> Vec<u8> {
        refusal(why)
    }
}

impl Bridge {
    fn run(&self, call: &Call, socket: &Arc<UnixStream>) -> coppice_api::Result<Outcome> {
        let watch = self.hangups.watch(socket, HalfClose::Ignore)?;
        self.tenant.sandbox(&self.sandbox)?.with_cancel(&watch.cancel).exec(call)
    }
}

fn parse(mut rest: &[u8]) -> Option<Call> {
    let mut field = || {
        let (length, after) = rest.split_first_chunk()?;
        let field;
        (field, rest) = after.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        Some(field)
    };
    let _execution_id = field()?;
    let command = field()?;
    let payload = field()?;
    let seconds = u32::from_le_bytes(*rest.first_chunk()?);
    let mut call = Call::shell(str::from_utf8(command).ok()?);
    call.stdin = Some(payload.into());
    call.timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
    Some(call)
}

fn answer(outcome: coppice_api::Result<Outcome>) -> Vec<u8> {
    match outcome {
        Ok(mut outcome) => {
            // The reply has no other place for these.
            let cut = outcome.truncated.then(|| "the output was truncated".into());
            let failed = outcome.guest_failure.map(|why| format!("the guest failed: {why}"));
            for notice in [cut, failed].into_iter().flatten() {
                outcome.stderr.extend(format!("\ncoppice: {notice}\n").bytes());
            }
            reply(outcome.exit_code, &outcome.stdout, &outcome.stderr)
        }
        Err(error) => refusal(&error.to_string()),
    }
}

fn refusal(why: &str) -> Vec<u8> {
    reply(NOT_RUN, b"", format!("coppice: {why}\n").as_bytes())
}

fn reply(exit_code: i32, stdout: &[u8], stderr: &[u8]) -> Vec<u8> {
    let mut message = [[0; 4], exit_code.to_le_bytes()].concat();
    for text in [stdout, stderr].map(String::from_utf8_lossy) {
        message.extend((text.len() as u64).to_le_bytes());
        message.extend(text.bytes());
    }
    let length = message.len() as u32 - 4;
    message[..4].copy_from_slice(&length.to_le_bytes());
    message
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn the_bridge_speaks_as_bincode_does(request: (String, String, Vec<u8>, u32), cut: usize) {
            let message = bincode::serialize(&request).unwrap();
            let call = parse(&message).unwrap();
            prop_assert_eq!(call.stdin.as_ref(), Some(&request.2));
            prop_assert_eq!(call.timeout.unwrap_or_default().as_secs(), u64::from(request.3));
            prop_assert!(parse(&message[..cut % message.len()]).is_none());

            let out = request.0;
            let err = String::from_utf8_lossy(&request.2).into_owned();
            let answer = reply(-3, out.as_bytes(), &request.2);
            let framed = (answer.len() as u32 - 4, -3, out, err);
            prop_assert_eq!(answer, bincode::serialize(&framed).unwrap());
        }
    }
}
