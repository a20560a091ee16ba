//! Reading a guest's IP packets, and making the few that need no connection.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    Icmpv4Packet, Icmpv6Packet, IpAddress, IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpPacket,
    TcpSeqNumber, UdpPacket,
};

use crate::{GATEWAY, MTU, dns};

const TCP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
/// How much of a packet an ICMP error repeats: any IP header, and the ports.
const QUOTED: usize = 68;

/// Who sends to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Flow {
    /// The sender.
    pub from: SocketAddr,
    /// The receiver.
    pub to: SocketAddr,
}

/// A whole packet from one host to another. Checksums are not looked at: nothing here is a wire.
pub struct Packet<'a> {
    /// All of it.
    pub bytes: &'a [u8],
    /// Its ends.
    pub flow: Flow,
    /// What it carries.
    pub body: Body<'a>,
}

/// What a [`Packet`] carries.
pub enum Body<'a> {
    /// A segment.
    Tcp(TcpPacket<&'a [u8]>),
    /// A datagram's payload.
    Udp(&'a [u8]),
    /// A request for an echo, whole. Its identifier stands as the port that it comes from.
    Ping(&'a [u8]),
}

impl<'a> Packet<'a> {
    /// `None` for what is to be dropped: fragments, multicast, other protocols and nonsense.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (from, to, protocol, payload): (IpAddr, IpAddr, _, _) = match bytes.first()? >> 4 {
            4 => {
                let whole = |ip: &Ipv4Packet<_>| !ip.more_frags() && ip.frag_offset() == 0;
                let ip = Ipv4Packet::new_checked(bytes).ok().filter(whole)?;
                (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
            }
            6 => {
                let ip = Ipv6Packet::new_checked(bytes).ok()?;
                (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
            }
            _ => return None,
        };
        let (ports, body) = match (protocol, payload) {
            (IpProtocol::Tcp, _) => {
                let tcp = TcpPacket::new_checked(payload).ok()?;
                ((tcp.src_port(), tcp.dst_port()), Body::Tcp(tcp))
            }
            (IpProtocol::Udp, _) => {
                let udp = UdpPacket::new_checked(payload).ok()?;
                ((udp.src_port(), udp.dst_port()), Body::Udp(udp.payload()))
            }
            (IpProtocol::Icmp, &[8, _, _, _, high, low, _, _, ..])
            | (IpProtocol::Icmpv6, &[128, _, _, _, high, low, _, _, ..]) => {
                ((u16::from_be_bytes([high, low]), 0), Body::Ping(payload))
            }
            _ => return None,
        };
        let flow = Flow { from: (from, ports.0).into(), to: (to, ports.1).into() };
        let is_host = |end: IpAddr| {
            !end.is_multicast() && !end.is_unspecified() && end != IpAddr::from([255; 4])
        };
        (is_host(from) && is_host(to)).then_some(Self { bytes, flow, body })
    }

    /// Whether it tries to reach something, rather than to go on with a connection.
    pub fn is_attempt(&self) -> bool {
        !matches!(&self.body, Body::Tcp(tcp) if !tcp.syn() || tcp.ack() || tcp.rst())
    }

    /// Its question, if it is one for the guest's own resolver.
    pub fn query(&self) -> Option<dns::Query> {
        match self.body {
            Body::Udp(payload) if self.flow.to == (GATEWAY, dns::PORT).into() => {
                dns::Query::parse(payload)
            }
            _ => None,
        }
    }

    /// The packet that makes its sender give up at once.
    pub fn refusal(&self) -> Option<Vec<u8>> {
        let back = self.flow.reversed();
        match &self.body {
            Body::Tcp(tcp) if tcp.rst() => None,
            Body::Tcp(tcp) if tcp.ack() => back.reset(tcp.ack_number().0),
            Body::Tcp(tcp) => back.segment_of_reset(0, Some(tcp.seq_number() + tcp.segment_len())),
            Body::Udp(_) | Body::Ping(_) => {
                back.unreachable(&self.bytes[..self.bytes.len().min(QUOTED)])
            }
        }
    }
}

/// Each packet is `None` if it would be too long, or its ends are of different families.
impl Flow {
    /// The other way.
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }

    /// A UDP packet.
    pub fn datagram(self, payload: &[u8]) -> Option<Vec<u8>> {
        self.packet(IpProtocol::Udp, UDP_HEADER + payload.len(), |bytes, from, to| {
            let mut udp = UdpPacket::new_unchecked(bytes);
            udp.set_src_port(self.from.port());
            udp.set_dst_port(self.to.port());
            udp.set_len((UDP_HEADER + payload.len()) as u16);
            udp.payload_mut().copy_from_slice(payload);
            udp.fill_checksum(&from, &to);
        })
    }

    /// A TCP reset, for a receiver that expects this sequence number next.
    pub fn reset(self, sequence: i32) -> Option<Vec<u8>> {
        self.segment_of_reset(sequence, None)
    }

    fn segment_of_reset(self, sequence: i32, ack: Option<TcpSeqNumber>) -> Option<Vec<u8>> {
        self.packet(IpProtocol::Tcp, TCP_HEADER, |bytes, from, to| {
            let mut tcp = TcpPacket::new_unchecked(bytes);
            tcp.set_src_port(self.from.port());
            tcp.set_dst_port(self.to.port());
            tcp.set_seq_number(TcpSeqNumber(sequence));
            tcp.set_ack_number(ack.unwrap_or_default());
            tcp.set_header_len(TCP_HEADER as u8);
            tcp.set_ack(ack.is_some());
            tcp.set_rst(true);
            tcp.fill_checksum(&from, &to);
        })
    }

    /// The reply to a [`Body::Ping`], from one that has the host's identifier.
    pub fn echo(self, reply: &[u8]) -> Option<Vec<u8>> {
        let mut message = reply.to_vec();
        message.get_mut(4..6)?.copy_from_slice(&self.to.port().to_be_bytes());
        self.icmp(&message)
    }

    /// ICMP's "port unreachable", which a socket reports as a refused connection.
    fn unreachable(self, quoted: &[u8]) -> Option<Vec<u8>> {
        let kind = if self.to.is_ipv4() { [3, 3] } else { [1, 4] };
        self.icmp(&[&kind, &[0; 6][..], quoted].concat())
    }

    fn icmp(self, message: &[u8]) -> Option<Vec<u8>> {
        let protocol = if self.to.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 };
        self.packet(protocol, message.len(), |bytes, from, to| {
            bytes.copy_from_slice(message);
            if let (IpAddress::Ipv6(from), IpAddress::Ipv6(to)) = (from, to) {
                Icmpv6Packet::new_unchecked(bytes).fill_checksum(&from, &to);
            } else {
                Icmpv4Packet::new_unchecked(bytes).fill_checksum();
            }
        })
    }

    fn packet(
        self,
        protocol: IpProtocol,
        len: usize,
        fill: impl FnOnce(&mut [u8], IpAddress, IpAddress),
    ) -> Option<Vec<u8>> {
        if self.from.is_ipv4() != self.to.is_ipv4() {
            return None;
        }
        let from = self.from.ip().into();
        let to = self.to.ip().into();
        let header = IpRepr::new(from, to, protocol, len, 64);
        let mut bytes =
            (header.buffer_len() <= MTU.into()).then(|| vec![0; header.buffer_len()])?;
        header.emit(&mut bytes[..], &ChecksumCapabilities::default());
        fill(&mut bytes[header.header_len()..], from, to);
        Some(bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, ..crate::seeded() })]

        #[test]
        fn a_damaged_packet_is_dropped_or_refused_and_a_refusal_draws_no_other(
            kind in 0..4_usize,
            damage in prop::collection::vec((0..64_usize, any::<u8>()), 0..4),
            len in 0..200_usize,
        ) {
            let ends = [["192.0.0.2:9", "192.0.0.1:53"], ["[fd00::2]:9", "[fd00::1]:53"]][kind / 2];
            let flow = Flow { from: ends[0].parse()?, to: ends[1].parse()? };
            let whole = if kind % 2 == 0 { flow.datagram(&[0; 30]) } else { flow.reset(7) };
            let mut bytes = whole.unwrap();
            prop_assert_eq!(Packet::parse(&bytes).unwrap().flow, flow);

            bytes.truncate(len);
            for (at, value) in damage {
                bytes.get_mut(at).into_iter().for_each(|byte| *byte = value);
            }
            if let Some(refusal) = Packet::parse(&bytes).and_then(|packet| packet.refusal()) {
                prop_assert!(Packet::parse(&refusal).and_then(|packet| packet.refusal()).is_none());
            }
        }
    }
}
