//! The commands that reach a server in the guest.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use coppice_protocol::{INIT, MAX_CHUNK, NOBODY_LISTENS, PORT_SOCKETS, Program};
use rustix::net::{Shutdown, shutdown};

use crate::pipes::unbuffered;

const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// How long one `listening` command waits. Atomic calls get their turn between two.
const MOMENT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub fn is_connection(program: &Program) -> bool {
    matches!(program, Program::Argv(argv) if argv.starts_with(&[INIT.into(), "connect".into()]))
}

/// `listening PORT`, which makes no connection that a server would have to answer. Returns the exit code.
pub fn await_listener(port: &str) -> i32 {
    let began = Instant::now();
    while !port.parse().is_ok_and(has_listener) {
        if began.elapsed() > MOMENT {
            return NOBODY_LISTENS;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    0
}

fn has_listener(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let ending = format!(":{port:04X}");
    let listens = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        matches!(fields[..], [_, address, _, LISTEN] if address.ends_with(&ending))
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
    tables.into_iter().any(|table| table.lines().any(listens))
}

/// `connect PORT` joins stdin and stdout to a connection. Returns the exit code. It prints no
/// complaint, since its client expects only the server's bytes.
pub fn connect(port: &str) -> i32 {
    match port.parse::<u16>().ok().and_then(dial) {
        Some(server) => relay(server.into()).is_err().into(),
        None => NOBODY_LISTENS,
    }
}

fn dial(port: u16) -> Option<OwnedFd> {
    if let Ok(server) = UnixStream::connect(format!("{PORT_SOCKETS}/{port}")) {
        return Some(server.into());
    }
    let server = LOCALHOST.into_iter().find_map(|ip| TcpStream::connect((ip, port)).ok())?;
    server.set_nodelay(true).ok()?;
    Some(server.into())
}

/// Ends when the server has no more to say.
fn relay(server: File) -> io::Result<()> {
    let input = unbuffered(io::stdin())?;
    let theirs = server.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        // A server that has stopped reading may still be answering.
        let _ = pump(input, &theirs);
        shutdown(&theirs, Shutdown::Write)
    })?;
    pump(&server, unbuffered(io::stdout())?)
}

/// Not `io::copy`, whose `splice` keeps a pipe locked against init while it waits for a socket.
fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; MAX_CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            len => to.write_all(&buffer[..len])?,
        }
    }
}
