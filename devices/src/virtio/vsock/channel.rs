//! The call channel. It ends inside the device, so all of it can be saved.

use coppice_protocol::PORT;
use serde::{Deserialize, Serialize};

use super::Resets;
use super::credit::Credit;
use super::fifo::{Fifo, WINDOW};
use super::packet::{Packet, Ports, Sender, op};
use crate::error::require;
use crate::{Error, Fault};

#[derive(Default)]
pub(crate) struct Channel {
    link: Option<Link>,
    from_guest: Fifo,
    to_guest: Fifo,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Link {
    guest_port: u32,
    /// Whether the guest has been told that it is connected.
    answered: bool,
    credit: Credit,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct State {
    link: Option<Link>,
    #[serde(with = "serde_bytes")]
    from_guest: Vec<u8>,
    #[serde(with = "serde_bytes")]
    to_guest: Vec<u8>,
}

impl State {
    pub fn check(&self) -> Result<(), Fault> {
        require(
            self.from_guest.len() <= WINDOW as usize,
            "the call channel holds more than the guest's credit",
        )?;
        require(
            self.link.is_some() || self.to_guest.is_empty(),
            "the call channel is closed, yet has bytes to deliver",
        )
    }
}

impl Channel {
    pub fn is_open(&self) -> bool {
        self.link.is_some()
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if !self.is_open() {
            return Err(Error::ChannelClosed);
        }
        self.to_guest.push(bytes);
        Ok(())
    }

    pub fn backlog(&self) -> usize {
        self.to_guest.len()
    }

    pub fn received(&self) -> &[u8] {
        self.from_guest.bytes()
    }

    pub fn consume(&mut self, len: usize) {
        let len = len.min(self.from_guest.len());
        self.from_guest.consume(len);
        if let Some(link) = &mut self.link {
            link.credit.consume(len);
        }
    }

    /// Keeps the guest's last words for the monitor to read.
    pub(super) fn close(&mut self) {
        self.link = None;
        self.to_guest.clear();
    }

    /// Takes a packet for the channel's port.
    pub(super) fn receive(&mut self, packet: &Packet, resets: &mut Resets) -> Result<(), Fault> {
        let header = &packet.header;
        match &mut self.link {
            None if header.op == op::REQUEST => {
                let mut credit = Credit::default();
                credit.observe(header);
                self.link = Some(Link { guest_port: header.ports.guest, answered: false, credit });
                self.from_guest.clear();
            }
            Some(link) if link.guest_port == header.ports.guest => {
                link.credit.observe(header);
                match header.op {
                    op::DATA if self.from_guest.admits(packet.len) => {
                        packet.append_to(&mut self.from_guest, 0)?;
                    }
                    op::CREDIT_UPDATE | op::CREDIT_REQUEST => {}
                    // Any shutdown included: calls need both directions.
                    _ => {
                        self.close();
                        resets.refuse(header);
                    }
                }
            }
            _ => resets.refuse(header),
        }
        Ok(())
    }

    /// Sends what the guest has credit and buffers for.
    pub(super) fn deliver(&mut self, sender: &mut Sender) -> Result<(), Fault> {
        let Some(link) = &mut self.link else {
            return Ok(());
        };
        let ports = Ports { host: PORT, guest: link.guest_port };
        loop {
            let sendable = self.to_guest.len().min(link.credit.available());
            let (op, len) = if !link.answered {
                (op::RESPONSE, 0)
            } else if sendable > 0 {
                (op::DATA, sendable)
            } else if link.credit.update_due(self.from_guest.len()) {
                (op::CREDIT_UPDATE, 0)
            } else {
                return Ok(());
            };
            let Some(room) = sender.room()? else {
                return Ok(());
            };
            let len = len.min(room);
            sender.send(link.credit.stamp(ports, op, len), &self.to_guest.bytes()[..len])?;
            self.to_guest.consume(len);
            link.answered = true;
        }
    }

    pub(super) fn save(&self) -> State {
        State {
            link: self.link.clone(),
            from_guest: self.from_guest.bytes().to_vec(),
            to_guest: self.to_guest.bytes().to_vec(),
        }
    }

    pub(super) fn restore(&mut self, state: &State) {
        self.link.clone_from(&state.link);
        self.from_guest.clear();
        self.from_guest.push(&state.from_guest);
        self.to_guest.clear();
        self.to_guest.push(&state.to_guest);
    }
}
