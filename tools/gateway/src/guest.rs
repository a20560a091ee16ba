//! HTTP to the servers in a tenant's guests, over the monitor's streams to their ports.
//!
//! In a request's URI, the host is the sandbox's id and the port is the guest's.

use std::collections::BTreeMap;
use std::time::Duration;

use coppice_api::frames::{HEAD, Kind, decode_head};
use coppice_api::routes::{CONNECT, EXEC};
use coppice_api::{CallLimits, ErrorKind, ExecRequest, Result, SandboxId, bad_request, host};
use http::Uri;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;

use crate::monitor::Monitor;
use crate::proxy::Pool;

/// The port of `coppice-envd`, which serves E2B's routes for processes, files and cells.
pub const ENVD_PORT: u16 = 49983;
const ENVD: &str = "/run/coppice/coppice-envd";
const MOST_IDLE: usize = 4;
const PIECE: usize = 64 << 10;
const MAX_FRAME: usize = 8 << 20;
const MAX_GREETING: usize = 1024;
/// E2B's clients look for these words.
const NOT_OPEN: &str = "the sandbox's port is not open, or its server hung up";

type Frames = BufReader<TokioIo<Upgraded>>;

pub struct Guests {
    /// It starts `coppice-envd` where that does not run.
    pub envd: Pool,
    /// It keeps no connection, since many small servers take one at a time.
    pub servers: Pool,
}

impl Guests {
    pub fn new(monitor: &Monitor, keeps_connections: bool) -> Self {
        let pool = |most_idle| {
            let monitor = monitor.clone();
            let connect = move |uri| Box::pin(connect(monitor.clone(), uri)) as _;
            Pool::new(most_idle, (ErrorKind::GuestFailed, NOT_OPEN), connect)
        };
        Self { envd: pool(if keeps_connections { MOST_IDLE } else { 0 }), servers: pool(0) }
    }
}

pub fn uri(sandbox: SandboxId, port: u16, path: &str) -> Result<Uri> {
    let authority = format!("{sandbox}:{port}");
    Uri::builder()
        .scheme("http")
        .authority(authority)
        .path_and_query(path)
        .build()
        .map_err(bad_request)
}

/// Starts `coppice-envd` unless it runs, and gives it these variables for all that it starts.
pub async fn start_envd(
    monitor: &Monitor,
    sandbox: &str,
    env: &BTreeMap<String, String>,
) -> Result<()> {
    let request = ExecRequest {
        argv: Some(vec![ENVD.into(), "start".into()]),
        stdin: Some(serde_json::to_string(env).map_err(bad_request)?),
        user: Some("0".into()),
        cwd: Some("/".into()),
        // It has all of the user's processes, so it gets as many as init allows.
        limits: Some(CallLimits { processes: Some(u32::MAX), ..CallLimits::default() }),
        ..ExecRequest::default()
    };
    let outcome = monitor.call(EXEC.at([sandbox]), &request).await?;
    let why = match outcome.exit_code {
        0 => return Ok(()),
        127 => "its image or snapshot is from before E2B's routes were set up".into(),
        _ => outcome.guest_failure.unwrap_or(outcome.stderr),
    };
    Err(ErrorKind::GuestFailed
        .because(format_args!("this sandbox cannot serve E2B's clients: {why}")))
}

async fn connect(monitor: Monitor, uri: Uri) -> Result<TokioIo<UnixStream>> {
    let sandbox = uri.host().unwrap_or_default();
    let port = uri.port_u16().unwrap_or_default();
    let open = || monitor.open(CONNECT.at([sandbox, &port.to_string()]));
    let mut frames = BufReader::with_capacity(PIECE, open().await?);
    // A request can be sent only once, so this must be known first.
    if port == ENVD_PORT && greet(&mut frames).await.is_err() {
        start_envd(&monitor, sandbox, &BTreeMap::new()).await?;
        frames = BufReader::with_capacity(PIECE, open().await?);
    }
    let (ours, theirs) = UnixStream::pair().map_err(host("make a socket"))?;
    tokio::spawn(relay(frames, theirs));
    Ok(TokioIo::new(ours))
}

async fn greet(frames: &mut Frames) -> io::Result<()> {
    frames.write_all(&Kind::Stdin.frame(b"HEAD /health HTTP/1.1\r\nHost: guest\r\n\r\n")).await?;
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") {
        let more = receive(frames).await?.filter(|_| reply.len() < MAX_GREETING);
        reply.extend(more.ok_or(io::ErrorKind::ConnectionRefused)?);
    }
    Ok(())
}

/// Ends when the guest's server has no more to say, or nobody is left to hear it.
async fn relay(frames: Frames, mut plain: UnixStream) -> io::Result<()> {
    let (mut from_guest, mut to_guest) = io::split(frames);
    let (mut from_client, mut to_client) = plain.split();
    let downward = async {
        while let Some(bytes) = receive(&mut from_guest).await? {
            to_client.write_all(&bytes).await?;
        }
        Ok(())
    };
    let upward = async {
        let mut buffer = vec![0; PIECE];
        while let len @ 1.. = from_client.read(&mut buffer).await? {
            let frame = Kind::Stdin.frame(&buffer[..len]);
            tokio::select! {
                // A server that has stopped reading may still be answering.
                _ = to_guest.write_all(&frame) => {}
                ended = await_hang_up(from_client.as_ref()) => return ended,
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = downward => ended,
        ended = upward => ended,
    }
}

/// It reads nothing, and so can wait beside a write that is stuck.
async fn await_hang_up(stream: &UnixStream) -> io::Result<()> {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if stream.ready(Interest::WRITABLE).await?.is_write_closed() {
            return Ok(());
        }
    }
}

/// The server's next bytes, or `None` at its end.
async fn receive(frames: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    let mut head = [0; HEAD];
    frames.read_exact(&mut head).await?;
    let (Some(Kind::Stdout), len @ ..=MAX_FRAME) = decode_head(head) else { return Ok(None) };
    let mut payload = vec![0; len];
    frames.read_exact(&mut payload).await?;
    Ok(Some(payload))
}
