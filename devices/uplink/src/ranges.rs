//! The addresses that are not the public Internet's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Where an organisation keeps its own servers.
    Private,
    /// What trusts a caller for being on the host: loopback, its link, and clouds' metadata.
    Local,
    /// No place to connect to.
    Void,
}

use Class::{Local, Private, Void};

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix))
}

const fn v6(segments: [u16; 8], prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), prefix))
}

const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);

/// The first that holds an address counts.
const RANGES: [(IpNet, Class); 23] = [
    // Metadata services outside the link-local range: Alibaba's, Azure's, Amazon's and Google's.
    (v4([100, 100, 100, 200], 32), Local),
    (v4([168, 63, 129, 16], 32), Local),
    (v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32), Local),
    (v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128), Local),
    (v4([0, 0, 0, 0], 8), Void),
    (v4([10, 0, 0, 0], 8), Private),
    (v4([100, 64, 0, 0], 10), Private),
    (v4([127, 0, 0, 0], 8), Local),
    (v4([169, 254, 0, 0], 16), Local),
    (v4([172, 16, 0, 0], 12), Private),
    (v4([192, 0, 0, 0], 24), Local),
    (v4([192, 168, 0, 0], 16), Private),
    (v4([198, 18, 0, 0], 15), Private),
    (v4([224, 0, 0, 0], 3), Void),
    (v6([0, 0, 0, 0, 0, 0, 0, 1], 128), Local),
    // These three carry an IPv4 address, which could be any.
    (v6([0x64, 0xff9b, 1, 0, 0, 0, 0, 0], 48), Local),
    (v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 32), Local),
    (v6([0x2002, 0, 0, 0, 0, 0, 0, 0], 16), Local),
    (v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7), Private),
    (v6([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10), Private),
    // The rest of what lies outside 2000::/3. A link-local address means nothing without its link.
    (v6([0, 0, 0, 0, 0, 0, 0, 0], 3), Void),
    (v6([0x4000, 0, 0, 0, 0, 0, 0, 0], 2), Void),
    (v6([0x8000, 0, 0, 0, 0, 0, 0, 0], 1), Void),
];

/// The IPv4 address that an IPv6 one is another way to write, or else itself.
pub fn plain(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if NAT64.contains(&address) => Ipv4Addr::from(v6.to_bits() as u32).into(),
        _ => address.to_canonical(),
    }
}

/// The range that a [`plain`] address is in, unless it is public.
pub fn of(address: IpAddr) -> Option<(IpNet, Class)> {
    RANGES.into_iter().find(|(range, _)| range.contains(&address))
}
