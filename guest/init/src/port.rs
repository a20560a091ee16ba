//! `connect PORT`: joins stdin and stdout to a TCP connection inside the guest.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};

use coppice_protocol::{INIT, MAX_CHUNK, NOBODY_LISTENS, Program};

use crate::transfer::unbuffered;

const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub fn is_connection(program: &Program) -> bool {
    matches!(program, Program::Argv(argv) if argv.starts_with(&[INIT.into(), "connect".into()]))
}

/// Returns the exit code. It prints no complaint, since its client expects only the server's bytes.
pub fn connect(port: &str) -> i32 {
    let dial = |port| LOCALHOST.into_iter().find_map(|ip| TcpStream::connect((ip, port)).ok());
    match port.parse::<u16>().ok().and_then(dial) {
        Some(server) => relay(server).is_err().into(),
        None => NOBODY_LISTENS,
    }
}

/// Ends when the server has no more to say.
fn relay(server: TcpStream) -> io::Result<()> {
    server.set_nodelay(true)?;
    let input = unbuffered(io::stdin())?;
    let theirs = server.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        // A server that has stopped reading may still be answering.
        let _ = pump(input, &theirs);
        theirs.shutdown(Shutdown::Write)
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
