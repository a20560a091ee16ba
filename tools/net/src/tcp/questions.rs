//! A guest's connection to its resolver, which it makes for an answer too long for a datagram.

use std::time::Instant;

use coppice_uplink::Packet;
use coppice_uplink::dns::Query;
use coppice_uplink::link::Link;
use smoltcp::socket::tcp::State;

use super::SMALL;
use super::stack::Stack;
use crate::gate::{Gate, Wait};
use crate::resolver::PATIENCE;

const MAX_QUERY: usize = 1024;

pub struct Questions {
    guest: Stack,
    /// When the question that waits for a lookup came.
    asked_at: Option<Instant>,
    pub opened: Instant,
    pub deadline: Option<Instant>,
}

impl Questions {
    pub fn open(syn: &Packet<'_>) -> Option<Self> {
        Some(Self {
            guest: Stack::listen(syn.flow.to, SMALL)?,
            asked_at: None,
            opened: Instant::now(),
            deadline: None,
        })
    }

    pub fn receive(&mut self, packet: &Packet<'_>, link: &Link) {
        self.guest.receive(packet.bytes, link);
    }

    /// Answers what can be answered. Returns whether it goes on.
    pub fn turn(&mut self, gate: &mut Gate<'_>, link: &Link, scratch: &mut Vec<u8>) -> bool {
        while self.answer_next(gate).unwrap_or(false) {}
        self.deadline = self.guest.transmit(link, scratch);
        self.guest.socket().is_active() && self.asked_at.is_none_or(|at| at.elapsed() < PATIENCE)
    }

    /// Each message comes after its length. A question stays in the socket until its answer has room.
    fn answer_next(&mut self, gate: &mut Gate<'_>) -> Result<bool, Wait> {
        let socket = self.guest.socket_mut();
        let mut buffer = [0; 2 + MAX_QUERY];
        let unread = socket.peek_slice(&mut buffer).unwrap_or(0);
        let end = 2 + usize::from(u16::from_be_bytes([buffer[0], buffer[1]]));
        if unread < end.min(buffer.len()) {
            if socket.state() == State::CloseWait {
                socket.close();
            }
            return Ok(false);
        }
        let Some(query) = buffer.get(2..end).and_then(Query::parse) else {
            socket.abort();
            return Ok(false);
        };
        gate.resolver.asked_at = *self.asked_at.get_or_insert_with(Instant::now);
        let answer = gate.answer(&query)?;
        self.asked_at = None;
        let message = [&(answer.len() as u16).to_be_bytes(), &answer[..]].concat();
        let has_room = socket.send_capacity() - socket.send_queue() >= message.len();
        Ok(has_room
            && socket.recv_slice(&mut buffer[..end]).is_ok()
            && socket.send_slice(&message).is_ok())
    }
}
