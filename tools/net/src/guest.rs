//! The way back to the guest.

use coppice_uplink::link::{Link, Message};

/// Sends the guest a packet, if there is one. A link that has closed is noticed by its reader.
pub fn deliver(link: &Link, packet: Option<impl AsRef<[u8]>>) {
    if let Some(packet) = packet {
        let _ = link.send(&Message::Packet(packet.as_ref()));
    }
}
