//! The streaming form of a call. After `101 Switching Protocols`, both sides send frames: a byte
//! for the kind, a big-endian `u32` length, and that many bytes.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::num::NonZeroU16;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use coppice_vmm::{Role, Size, Stream};

use super::calls::{self, Encoding};
use super::server::has_stopped_sending;
use super::v1::Nothing;
use super::{Api, Request, Result, bad, body, classify};

/// What a request's `Upgrade` header asks for.
pub const PROTOCOL: &str = "coppice-stream";
const SWITCHING: &[u8] =
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: coppice-stream\r\n\r\n";

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const END: u8 = 3;
const RESIZE: u8 = 4;
const SIGNAL: u8 = 5;

impl Api {
    pub(super) fn start_stream(&self, request: &Request) -> Result<Stream> {
        let path: Vec<_> = request.path.iter().map(String::as_str).collect();
        match (request.method.as_str(), path.as_slice()) {
            ("POST", ["v1", "sandboxes", id, rest @ ..])
                if matches!(rest, ["exec"] | ["processes", _, "attach"]) =>
            {
                self.tenant.sandbox(id)?.stream(calls::call(request, rest)?.0)
            }
            ("POST", ["v1", "sandboxes", id, "ports", port]) => {
                let wrong = || bad(format_args!("a port is 1 to 65535, not {port:?}"));
                let port: NonZeroU16 = port.parse().map_err(|_| wrong())?;
                body::<Nothing>(request).and(self.tenant.sandbox(id))?.connect(port.get())
            }
            _ => Err(bad("only exec, attach and ports have a streaming form")),
        }
    }
}

/// Serves `call` until it ends. `early` is what the client has sent after its request.
pub fn converse(call: Stream, shared: &Arc<UnixStream>, early: Vec<u8>) -> io::Result<()> {
    let mut socket = &**shared;
    // A user may be reading along, at any pace, and the call holds no thread but its own.
    socket.set_read_timeout(None)?;
    socket.set_write_timeout(None)?;
    let call = Arc::new(call);
    let theirs = shared.clone();
    socket.write_all(SWITCHING)?;
    let listener = call.clone();
    let listener = Role::Control.spawn("input", move || {
        let input = BufReader::with_capacity(64 << 10, early.as_slice().chain(&*theirs));
        let ended = listen(&listener, input, &|| has_stopped_sending(&theirs));
        listener.cancel();
        ended.err().filter(|error| error.kind() == io::ErrorKind::InvalidData)
    })?;

    let sent = relay(&call, socket).inspect_err(|_| call.cancel());
    let outcome = call.finish();
    // From here the client's writes fail, though it can still read.
    let _ = socket.shutdown(Shutdown::Read);
    let outcome = match listener.join() {
        Ok(Some(mistake)) if outcome.is_err() => Err(bad(mistake)),
        _ => outcome,
    };
    let end = outcome.map(|outcome| calls::reply(&outcome, Encoding::Utf8)).unwrap_or_else(|error| {
        serde_json::json!({"code": classify(error.kind()).1, "fault_message": error.to_string()})
    });
    sent.and_then(|()| send(socket, END, end.to_string().as_bytes()))?;
    // Closing with input unread would reset the connection.
    io::copy(&mut socket, &mut io::sink()).map(drop)
}

fn relay(call: &Stream, socket: &UnixStream) -> io::Result<()> {
    while let Some(chunk) = call.read(&|| false) {
        for (kind, bytes) in [(STDOUT, chunk.stdout), (STDERR, chunk.stderr)] {
            if !bytes.is_empty() {
                send(socket, kind, &bytes)?;
            }
        }
    }
    Ok(())
}

fn send(mut socket: &UnixStream, kind: u8, payload: &[u8]) -> io::Result<()> {
    socket.write_all(&[&[kind][..], &(payload.len() as u32).to_be_bytes(), payload].concat())
}

/// Passes on the client's frames until it hangs up, or sends one that is invalid.
fn listen(call: &Stream, mut input: impl Read, gone: &dyn Fn() -> bool) -> io::Result<()> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let mut buffer = vec![0; 64 << 10];
    loop {
        let [kind, len @ ..] = take::<5>(&mut input)?;
        match (kind, u32::from_be_bytes(len) as usize) {
            (STDIN, 0) => call.close_input(gone),
            (STDIN, mut left) => {
                while left > 0 {
                    let room = left.min(buffer.len());
                    let len @ 1.. = input.read(&mut buffer[..room])? else { return Ok(()) };
                    call.write(&buffer[..len], gone);
                    left -= len;
                }
            }
            (RESIZE, 4) => {
                let rows = u16::from_be_bytes(take(&mut input)?);
                call.resize(Size { rows, cols: u16::from_be_bytes(take(&mut input)?) }, gone);
            }
            (SIGNAL, 1) => {
                let [signal] = take(&mut input)?;
                call.signal(signal, gone).map_err(|error| invalid(error.to_string()))?;
            }
            (_, len) => return Err(invalid(format!("no frame has kind {kind} and length {len}"))),
        }
    }
}

fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}
