//! `forward`: ports of a sandbox on this host's loopback.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_api::ErrorKind;
use coppice_api::routes::{CONNECT, Empty};
use coppice_client::{Client, Endpoint, Error, Event, Input, Stream};
use rustix::net::sockopt::set_socket_linger;
use serde_json::json;

use crate::output::{Output, notice};
use crate::{monitor, peer, sandbox};

/// How long to leave a listener alone after an error, such as a lack of descriptors.
const RESPITE: Duration = Duration::from_millis(200);

/// How long a peer may go on sending once the guest has closed.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    /// 0 for any that is free.
    host: u16,
    guest: u16,
}

/// Where a listener's connections go.
#[derive(Clone)]
struct Target {
    endpoint: Endpoint,
    sandbox: String,
    port: u16,
    /// Any user of this host may connect.
    public: bool,
    /// Hears that the sandbox or its monitor is gone.
    lost: Sender<Error>,
}

/// Parses `PORT`, `HOST_PORT:PORT` or `:PORT`.
pub fn ports(text: &str) -> Result<Ports, &'static str> {
    let (host, guest) = text.split_once(':').unwrap_or((text, text));
    match (if host.is_empty() { Ok(0) } else { host.parse() }, guest.parse()) {
        (Ok(host), Ok(guest @ 1..)) => Ok(Ports { host, guest }),
        _ => Err("expected a port such as 8000, or 18000:8000 for another number on this host"),
    }
}

/// Ends with an error at the first connection that finds the sandbox gone.
pub fn run(out: Output, name: &str, ports: &[Ports], public: bool) -> Result<()> {
    let mut client = monitor::connect()?;
    // The name could pass to another sandbox.
    let id = sandbox::id_of(&mut client, name)?;
    let (lost, loss) = mpsc::channel();
    let mut forwards = Vec::new();
    let mut lines = Vec::new();
    for &Ports { host, guest: port } in ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host)).with_context(|| {
            format!("cannot listen on port {host}; with 0:{port}, any free one is taken")
        })?;
        let address = listener.local_addr()?;
        forwards.push(json!({"address": address.to_string(), "port": port}));
        lines.push(address);
        let endpoint = client.endpoint().clone();
        let sandbox = id.clone();
        let target = Target { endpoint, sandbox, port, public, lost: lost.clone() };
        thread::Builder::new().spawn(move || target.accept(&listener))?;
    }
    out.result(&json!({"sandbox": id, "forwards": forwards}), lines)?;
    Err(loss.recv()?.into())
}

/// Forwards one port, from any that is free, for as long as this process lives.
pub fn in_background(endpoint: Endpoint, sandbox: String, port: u16) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen")?;
    let address = listener.local_addr()?;
    let target = Target { endpoint, sandbox, port, public: false, lost: mpsc::channel().0 };
    thread::Builder::new().spawn(move || target.accept(&listener))?;
    Ok(address)
}

impl Target {
    fn accept(&self, listener: &TcpListener) {
        for peer in listener.incoming() {
            let target = self.clone();
            let served = peer.and_then(|peer| {
                if self.admits(&peer) {
                    thread::Builder::new().spawn(|| target.serve(peer))?;
                }
                Ok(())
            });
            if let Err(error) = served {
                notice(format_args!("cannot take a connection to port {}: {error}", self.port));
                thread::sleep(RESPITE);
            }
        }
    }

    fn admits(&self, connection: &TcpStream) -> bool {
        if self.public {
            return true;
        }
        let who = match peer::user(connection) {
            Ok(Some(user)) if user == 0 || user == rustix::process::geteuid().as_raw() => {
                return true;
            }
            Ok(Some(user)) => format!("the user {user}"),
            Ok(None) => {
                "a client that has left, or that a kernel without tcp_diag cannot name".into()
            }
            Err(error) => format!("a client that could not be identified ({error})"),
        };
        notice(format_args!("port {}: refused {who}; --public lets anyone connect", self.port));
        let _ = set_socket_linger(connection, Some(Duration::ZERO));
        false
    }

    fn serve(self, peer: TcpStream) {
        let target = CONNECT.at([&self.sandbox, &self.port.to_string()]);
        let stream =
            Client::connect(&self.endpoint).and_then(|client| client.open(target, &Empty {}));
        let ended = stream.and_then(|stream| relay(stream, &peer));
        if !matches!(ended, Ok(true)) {
            // A reset, so that the peer cannot take what it got for the whole.
            let _ = set_socket_linger(&peer, Some(Duration::ZERO));
        }
        match ended {
            Ok(_) => {}
            Err(error @ Error::Api { status: 404, .. }) => drop(self.lost.send(error)),
            Err(error) if self.endpoint.socket().is_some_and(|it| !it.exists()) => {
                drop(self.lost.send(error))
            }
            Err(error) => notice(format_args!("port {}: {error}", self.port)),
        }
    }
}

/// Returns whether the guest closed the connection in good order, and the peer heard all of it.
fn relay(mut stream: Stream, mut peer: &TcpStream) -> Result<bool, Error> {
    thread::scope(|scope| {
        let input = stream.input();
        let (sending, sent) = mpsc::channel::<()>();
        let sender =
            thread::Builder::new().spawn_scoped(scope, move || (send(peer, input), drop(sending)));
        if sender.is_err() {
            return Ok(false);
        }
        let ended = loop {
            match stream.receive() {
                Ok(Event::Stdout(bytes)) if peer.write_all(&bytes).is_err() => break Ok(false),
                Ok(Event::Stdout(_) | Event::Stderr(_)) => {}
                Ok(Event::End(reply)) => break Ok(reply.exit_code == 0),
                // The sender hung up, since the peer has left.
                Err(error) if error.is(ErrorKind::Cancelled) => break Ok(false),
                Err(error) => break Err(error),
            }
        };
        // The sender is waiting on this or on the peer.
        drop(stream);
        if matches!(ended, Ok(true)) {
            // Closing with input unread would reset the connection, and lose the end of the reply.
            let _ = peer.shutdown(Shutdown::Write);
            let _ = sent.recv_timeout(LINGER);
        }
        let _ = peer.shutdown(Shutdown::Read);
        ended
    })
}

/// Reads all that the peer sends, even what the guest no longer takes.
fn send(mut peer: &TcpStream, mut input: Input) -> io::Result<()> {
    let _ = peer.set_nodelay(true);
    match io::copy(&mut peer, &mut input) {
        Ok(_) => input.close(),
        Err(_) => input.abort().and(io::copy(&mut peer, &mut io::sink()).map(drop)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_port_has_the_same_number_on_the_host() {
        for (text, host, guest) in
            [("80", 80, 80), ("8:80", 8, 80), ("0:80", 0, 80), (":80", 0, 80)]
        {
            assert_eq!(ports(text), Ok(Ports { host, guest }));
        }
        for text in ["", "0", "80:", "80:0", "65536", "http", "0.0.0.0:80:80"] {
            assert!(ports(text).is_err(), "{text}");
        }
    }
}
