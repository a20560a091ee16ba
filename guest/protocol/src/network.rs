//! The guest's side of its uplink. It is the same in every sandbox, and snapshots depend on it.

use core::net::{Ipv4Addr, Ipv6Addr};

/// The hardware address by which init knows the uplink from a TAP's interface.
pub const MAC: [u8; 6] = [0x06, 0xc0, 0x99, 0x1c, 0xe0, 0x02];
/// The guest's address. RFC 7335 sets its network aside for links that never leave a host.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
/// The length of that network's prefix.
pub const PREFIX: u8 = 29;
/// Its router and resolver, which also stands for the host's loopback.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
/// The guest's IPv6 address.
pub const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfdc0, 0x991c, 0xe000, 0, 0, 0, 0, 2);
