//! The metadata service: a JSON document that a guest reads over HTTP, as it would on EC2.
//!
//! The network device hands it the frames for its address, which never reach the link. No snapshot
//! holds its connections or tokens: a restore ends them all.

mod http;
mod tcp;
mod tokens;

use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, IPV4_HEADER_LEN, Ipv4Packet,
};

use crate::Responder;

/// The same as Firecracker's, which a guest may have in a static neighbour entry.
const MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);

/// Where and how a machine's guest reaches the metadata service.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MmdsConfig {
    /// The ids of the network interfaces on which it answers.
    pub interfaces: Vec<String>,
    /// Its address, which is link-local.
    pub address: Ipv4Addr,
    /// Every read needs a session token, as in version 2 of EC2's service.
    pub tokens_required: bool,
    /// Answers are plain text even for a guest that asks for JSON.
    pub text_only: bool,
}

impl Default for MmdsConfig {
    fn default() -> Self {
        let address = Ipv4Addr::new(169, 254, 169, 254);
        Self { interfaces: Vec::new(), address, tokens_required: false, text_only: false }
    }
}

/// The document that the metadata service serves. It is in no snapshot.
#[derive(Default)]
pub struct Metadata {
    fetch: Option<Box<dyn Fn() -> Value + Send + Sync>>,
    document: RwLock<Arc<Value>>,
    counters: Mutex<MmdsCounters>,
}

/// What guests have asked of the metadata service.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MmdsCounters {
    /// Frames from guests.
    pub frames_received: u64,
    /// Frames to guests.
    pub frames_sent: u64,
    /// Their size.
    pub bytes_sent: u64,
    /// Connections opened.
    pub connections_opened: u64,
    /// Connections that have ended.
    pub connections_closed: u64,
    /// Reads with no token, refused or not.
    pub missing_tokens: u64,
    /// Reads with a token that is not valid, refused or not.
    pub invalid_tokens: u64,
}

impl Metadata {
    /// One whose document is kept elsewhere, and fetched for each read.
    pub fn fetched_by(fetch: impl Fn() -> Value + Send + Sync + 'static) -> Self {
        Self { fetch: Some(Box::new(fetch)), ..Self::default() }
    }

    /// The document, which is null until it is set.
    pub fn get(&self) -> Arc<Value> {
        self.fetch.as_ref().map_or_else(|| self.document.read().clone(), |fetch| fetch().into())
    }

    /// Replaces the document.
    pub fn set(&self, document: Value) {
        *self.document.write() = Arc::new(document);
    }

    /// The totals so far.
    pub fn counters(&self) -> MmdsCounters {
        *self.counters.lock()
    }
}

/// The metadata service on one interface.
pub struct Mmds {
    address: Ipv4Addr,
    metadata: Arc<Metadata>,
    service: http::Service,
    /// Built for the first packet, so that a guest that sends none costs nothing.
    tcp: Option<tcp::Server>,
    guest_mac: EthernetAddress,
    arp_reply: Option<ArpRepr>,
}

enum Incoming<'a> {
    WhoHas(Ipv4Addr),
    Packet(&'a [u8]),
}

impl Mmds {
    /// A service with no connections, to which no earlier one's tokens are known.
    pub fn new(config: &MmdsConfig, metadata: Arc<Metadata>) -> Self {
        Self {
            address: config.address,
            service: http::Service::new(config, metadata.clone()),
            metadata,
            tcp: None,
            guest_mac: EthernetAddress::BROADCAST,
            arp_reply: None,
        }
    }

    /// What a frame holds and who sent it, if it is for us.
    fn parse<'a>(&self, frame: &'a [u8]) -> Option<(Incoming<'a>, EthernetAddress)> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let mut ethertype = frame.ethertype();
        let mut payload = frame.payload();
        // The host would take a frame of VLAN 0 as it does one with no tag.
        while let (0x8100 | 0x88a8, [_, _, high, low, rest @ ..]) = (u16::from(ethertype), payload)
        {
            ethertype = u16::from_be_bytes([*high, *low]).into();
            payload = rest;
        }
        let (incoming, target) = match (ethertype, payload) {
            (EthernetProtocol::Arp, payload) => {
                match ArpRepr::parse(&ArpPacket::new_checked(payload).ok()?) {
                    Ok(ArpRepr::EthernetIpv4 {
                        source_protocol_addr,
                        target_protocol_addr,
                        ..
                    }) => (Incoming::WhoHas(source_protocol_addr), target_protocol_addr),
                    _ => return None,
                }
            }
            // Even a malformed packet for this address must not reach the host's network, where
            // the host's own metadata service may have it.
            (EthernetProtocol::Ipv4, payload) if payload.len() >= IPV4_HEADER_LEN => {
                (Incoming::Packet(payload), Ipv4Packet::new_unchecked(payload).dst_addr())
            }
            _ => return None,
        };
        (target == self.address).then(|| (incoming, frame.src_addr()))
    }

    fn frame(&self, ethertype: EthernetProtocol, payload: &[u8]) -> Vec<u8> {
        let header = EthernetRepr { src_addr: MAC, dst_addr: self.guest_mac, ethertype };
        let mut frame = vec![0; header.buffer_len()];
        header.emit(&mut EthernetFrame::new_unchecked(&mut frame));
        frame.extend_from_slice(payload);
        let mut counters = self.metadata.counters.lock();
        counters.frames_sent += 1;
        counters.bytes_sent += frame.len() as u64;
        frame
    }
}

impl Responder for Mmds {
    fn wants(&self, frame: &[u8]) -> bool {
        self.parse(frame).is_some()
    }

    fn receive(&mut self, frame: &[u8]) {
        let Some((incoming, sender)) = self.parse(frame) else { return };
        self.metadata.counters.lock().frames_received += 1;
        self.guest_mac = sender;
        match incoming {
            Incoming::WhoHas(asker) => {
                self.arp_reply = Some(ArpRepr::EthernetIpv4 {
                    operation: ArpOperation::Reply,
                    source_hardware_addr: MAC,
                    source_protocol_addr: self.address,
                    target_hardware_addr: sender,
                    target_protocol_addr: asker,
                });
            }
            Incoming::Packet(packet) => {
                let new = || tcp::Server::new(self.address, self.metadata.clone());
                self.tcp.get_or_insert_with(new).receive(packet, &mut self.service);
            }
        }
    }

    fn next_frame(&mut self) -> Option<Vec<u8>> {
        if let Some(reply) = self.arp_reply.take() {
            let mut packet = vec![0; reply.buffer_len()];
            reply.emit(&mut ArpPacket::new_unchecked(&mut packet));
            return Some(self.frame(EthernetProtocol::Arp, &packet));
        }
        let packet = self.tcp.as_mut()?.next_packet()?;
        Some(self.frame(EthernetProtocol::Ipv4, &packet))
    }

    fn reset(&mut self) {
        self.tcp = None;
        self.arp_reply = None;
        self.service.revoke_tokens();
    }
}
