//! The control socket: our routes under `/v1`, and Firecracker's everywhere else.

use std::io::{self, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use coppice_api::routes::Operation;
use coppice_api::{ErrorKind, bad_request};

use super::firecracker::Firecracker;
use super::v1::{Exchange, V1};
use crate::connections::Connection;
use crate::exit::Exit;
use crate::http::{BUSY, End, Reader, Response};
use crate::socket::Protocol;

pub struct ControlSocket {
    pub v1: V1,
    pub firecracker: Arc<Firecracker>,
    pub exit: Sender<Exit>,
}

impl Protocol for ControlSocket {
    fn converse(&self, connection: &mut Connection) -> io::Result<()> {
        let socket = connection.stream.clone();
        let mut stream = &*socket;
        let mut reader = Reader::default();
        let mut lease = None;
        let shutting_down = self.v1.tenant.shutting_down();
        let mut hang_up = None;
        loop {
            if lease.is_none() {
                connection.rest();
            } else if hang_up.is_none() {
                // So a lease's holder knows to wait for the next monitor.
                let socket = socket.clone();
                let end = move || drop(socket.shutdown(Shutdown::Read));
                hang_up = Some(shutting_down.on_cancel(end));
            }
            let (request, extras) = match reader.next(&mut stream) {
                Ok(request) => request,
                Err(End::Closed) => return Ok(()),
                Err(End::Refused(why)) => {
                    return stream.write_all(&Response::fault(bad_request(why)).encode(false));
                }
                Err(End::Busy) => return stream.write_all(&Self::refusal(BUSY)),
            };
            let operation = request.operation();
            // A client asks for the version to learn whether we are there.
            let is_vital = operation == Some(Operation::Shutdown) || request.path == ["version"];
            if let Err(refusal) = connection.begin(is_vital) {
                return stream.write_all(&refusal);
            }

            let mut exchange = Exchange {
                request: &request,
                extras: &extras,
                socket: &socket,
                reader: &mut reader,
                lease: &mut lease,
                keep_alive: request.keep_alive,
            };
            let response = match operation {
                _ if extras.upgrade && extras.unread.is_none() => {
                    return self.v1.stream(operation, exchange);
                }
                Some(operation) => self.v1.serve(operation, &mut exchange),
                None if request.path.first().is_some_and(|first| first == "v1") => {
                    Some(Response::fault(request.no_route()))
                }
                None => Some(self.firecracker.serve(&request)),
            };
            if let Some(response) = response {
                let sent = stream.write_all(&response.encode(exchange.keep_alive));
                if response.last {
                    let _ = self.exit.send(Exit::Requested);
                }
                sent?;
            }
            if !exchange.keep_alive {
                return Ok(());
            }
        }
    }

    fn refusal(why: &str) -> Vec<u8> {
        Response::fault(ErrorKind::OverBudget.because(why)).encode(false)
    }
}
