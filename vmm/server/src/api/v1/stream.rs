//! The streaming form of a call, whose frames `coppice_api::frames` describes.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use coppice_api::frames::{End, Kind, decode_head};
use coppice_api::routes::{Empty, Operation};
use coppice_api::{Encoding, Result, bad_request};
use coppice_vmm::{CancelToken, CellOutput, CellStream, Role, Size, Stream};

use super::{Exchange, V1, calls};
use crate::hangups::{HalfClose, Hangups};
use crate::http::{Request, Response};

const SWITCHING: &[u8] =
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: coppice-stream\r\n\r\n";

enum Started {
    Call(Stream),
    Cell(CellStream),
}

impl V1 {
    /// Serves a request for the streaming form, which takes over its connection.
    pub fn stream(&self, operation: Option<Operation>, exchange: Exchange<'_>) -> io::Result<()> {
        let Exchange { request, socket, reader, .. } = exchange;
        if operation == Some(Operation::Supply) {
            (&**socket).write_all(SWITCHING)?;
            self.suppliers.add(socket.clone());
            return Ok(());
        }
        let started = self.hangups.watch(socket, HalfClose::Cancel).and_then(|watch| {
            let call = self.start_stream(operation, request, &watch.cancel)?;
            Ok((call, watch))
        });
        match started {
            Ok((Started::Cell(cell), _watch)) => narrate(cell, socket),
            Ok((Started::Call(call), _watch)) => {
                let early = std::mem::take(reader).into_rest();
                converse(call, socket, early, self.hangups.clone())
            }
            // Frames may be on their way, and are no requests.
            Err(error) => (&**socket).write_all(&Response::fault(error).encode(false)),
        }
    }

    fn start_stream(
        &self,
        operation: Option<Operation>,
        request: &Request,
        cancel: &CancelToken,
    ) -> Result<Started> {
        let parameters = operation.map(|it| it.parameters(&request.path)).unwrap_or_default();
        let sandbox = |id| self.tenant.sandbox(id).map(|sandbox| sandbox.with_cancel(cancel));
        let call = match (operation, &parameters[..]) {
            (Some(Operation::Exec), [id]) => sandbox(id)?.stream(calls::call_of(request.json()?)?),
            (Some(Operation::Attach), [id, process]) => {
                let sandbox = sandbox(id)?;
                sandbox.stream(calls::attachment_of(&sandbox, process, request.json()?)?)
            }
            (Some(Operation::RunCode), [id]) => {
                let cell = calls::cell_of(request.json()?);
                return sandbox(id)?.stream_cell(&cell).map(Started::Cell);
            }
            (Some(Operation::Connect), [id, port]) => {
                let port = calls::port_number(port)?;
                request.json::<Empty>()?;
                sandbox(id)?.connect(port)
            }
            _ => Err(bad_request("only exec, attach, code and ports have a streaming form")),
        };
        call.map(Started::Call)
    }
}

/// Serves `cell` until it ends. It takes no frames.
fn narrate(mut cell: CellStream, mut socket: &UnixStream) -> io::Result<()> {
    socket.set_write_timeout(None)?;
    socket.write_all(SWITCHING)?;
    let sent = std::iter::from_fn(|| cell.read()).flatten().try_for_each(|output| {
        let (kind, payload) = match output {
            CellOutput::Stdout(bytes) => (Kind::Stdout, bytes),
            CellOutput::Stderr(bytes) => (Kind::Stderr, bytes),
            CellOutput::Display(display) => (Kind::Display, serde_json::to_vec(&display)?),
        };
        if payload.is_empty() { Ok(()) } else { socket.write_all(&kind.frame(&payload)) }
    });
    let sent = sent.inspect_err(|_| cell.cancel());
    let end = match cell.finish() {
        Ok(ended) => serde_json::to_vec(&calls::cell_reply(ended))?,
        Err(error) => serde_json::to_vec(&End::Fault((&error).into()))?,
    };
    sent?;
    let _ = socket.shutdown(Shutdown::Read);
    socket.write_all(&Kind::End.frame(&end))?;
    io::copy(&mut socket, &mut io::sink()).map(drop)
}

/// Serves `call` until it ends. `early` is what the client has sent after its request.
fn converse(
    call: Stream,
    shared: &Arc<UnixStream>,
    early: Vec<u8>,
    hangups: Arc<Hangups>,
) -> io::Result<()> {
    let mut socket = &**shared;
    // A user may be reading along, at any pace, and the call holds no thread but its own.
    socket.set_read_timeout(None)?;
    socket.set_write_timeout(None)?;
    let call = Arc::new(call);
    let theirs = shared.clone();
    socket.write_all(SWITCHING)?;
    let listener = call.clone();
    let listener = Role::Device.spawn("input", move || {
        let input = BufReader::with_capacity(64 << 10, early.as_slice().chain(&*theirs));
        let ended = listen(&listener, input, &theirs, &hangups);
        listener.cancel();
        ended.err().filter(|error| error.kind() == io::ErrorKind::InvalidData)
    })?;

    let sent = relay(&call, socket).inspect_err(|_| call.cancel());
    let outcome = call.finish();
    // From here the client's writes fail, though it can still read.
    let _ = socket.shutdown(Shutdown::Read);
    let outcome = match listener.join() {
        Ok(Some(mistake)) if outcome.is_err() => Err(bad_request(mistake)),
        _ => outcome,
    };
    let end = match outcome {
        Ok(outcome) => End::Outcome(calls::reply(outcome, Encoding::Utf8)),
        Err(error) => End::Fault((&error).into()),
    };
    sent?;
    socket.write_all(&Kind::End.frame(&serde_json::to_vec(&end)?))?;
    // Closing with input unread would reset the connection.
    io::copy(&mut socket, &mut io::sink()).map(drop)
}

fn relay(call: &Stream, mut socket: &UnixStream) -> io::Result<()> {
    while let Some(chunk) = call.read() {
        for (kind, bytes) in [(Kind::Stdout, chunk.stdout), (Kind::Stderr, chunk.stderr)] {
            if !bytes.is_empty() {
                socket.write_all(&kind.frame(&bytes))?;
            }
        }
    }
    Ok(())
}

/// Passes on the client's frames until it hangs up, or sends one that is invalid.
fn listen(
    call: &Stream,
    mut input: impl Read,
    socket: &UnixStream,
    hangups: &Hangups,
) -> io::Result<()> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let mut buffer = vec![0; 64 << 10];
    loop {
        let head = take(&mut input)?;
        match decode_head(head) {
            (Some(Kind::Stdin), 0) => hangups.pass_on(socket, || call.close_input()),
            (Some(Kind::Stdin), mut left) => {
                while left > 0 {
                    let room = left.min(buffer.len());
                    let len @ 1.. = input.read(&mut buffer[..room])? else { return Ok(()) };
                    hangups.pass_on(socket, || call.write(&buffer[..len]));
                    left -= len;
                }
            }
            (Some(Kind::Resize), 4) => {
                let rows = u16::from_be_bytes(take(&mut input)?);
                let cols = u16::from_be_bytes(take(&mut input)?);
                hangups.pass_on(socket, || call.resize(Size { rows, cols }));
            }
            (Some(Kind::Signal), 1) => {
                let [signal] = take(&mut input)?;
                let sent = hangups.pass_on(socket, || call.signal(signal));
                sent.map_err(|error| invalid(error.to_string()))?;
            }
            (_, len) => {
                return Err(invalid(format!("no frame has kind {} and length {len}", head[0])));
            }
        }
    }
}

fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}
