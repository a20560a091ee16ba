//! Sets up the uplink, once. Whether anything lies beyond it is the monitor's business.
//!
//! Nothing is discovered or renewed, so an idle guest sends no packet: there is no ARP, and no
//! IPv6 link-local address, solicitation or check for duplicates.

use std::fs;
use std::io::{Error, Result};
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use coppice_protocol::network::{GATEWAY, GUEST, GUEST_V6, MAC, PREFIX};
use libc::{
    IFA_F_NODAD, IFA_LOCAL, IFF_NOARP, IFF_UP, NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST,
    RT_TABLE_MAIN, RTA_GATEWAY, RTA_OIF, RTM_NEWADDR, RTM_NEWROUTE, RTM_SETLINK, RTN_UNICAST,
    RTPROT_BOOT,
};
use rustix::net::{self, AddressFamily, SocketType};

use crate::{etc, files};

const AF_INET: u8 = libc::AF_INET as u8;
const AF_INET6: u8 = libc::AF_INET6 as u8;
const INTERFACE: &str = "eth0";

/// Leaves any other interface, such as a TAP's, to whoever configured that.
pub fn set_up() -> Result<()> {
    let property = |name| fs::read_to_string(format!("/sys/class/net/{INTERFACE}/{name}"));
    if !property("address").is_ok_and(|mac| mac.trim().replace(':', "") == files::hex(&MAC)) {
        return Ok(());
    }
    let index = property("ifindex")?.trim().parse().map_err(Error::other)?;
    let setting =
        |name, value| fs::write(format!("/proc/sys/net/ipv6/conf/{INTERFACE}/{name}"), value);
    // A kernel may have been built or booted without it.
    let has_ipv6 = setting("accept_ra", "0").and_then(|()| setting("addr_gen_mode", "1")).is_ok();

    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let interface = Interface { socket, index };
    interface.bring_up()?;
    interface.add_address(GUEST.into(), PREFIX)?;
    interface.add_default_route(AF_INET, &attribute(RTA_GATEWAY, &GATEWAY.octets()))?;
    etc::keep_in_ram("resolv.conf", |_| format!("nameserver {GATEWAY}\n").into())?;
    if has_ipv6 {
        interface.add_address(GUEST_V6.into(), 128)?;
        interface.add_default_route(AF_INET6, &[])?;
    }
    Ok(())
}

/// The structures are those of `rtnetlink(7)`.
struct Interface {
    socket: OwnedFd,
    index: u32,
}

impl Interface {
    fn bring_up(&self) -> Result<()> {
        let flags = (IFF_UP | IFF_NOARP).cast_unsigned();
        self.request(
            RTM_SETLINK,
            &[[0, self.index, flags, flags].map(u32::to_ne_bytes).as_flattened()],
        )
    }

    fn add_address(&self, address: IpAddr, prefix: u8) -> Result<()> {
        let (family, address) = match address {
            IpAddr::V4(address) => (AF_INET, attribute(IFA_LOCAL, &address.octets())),
            IpAddr::V6(address) => (AF_INET6, attribute(IFA_LOCAL, &address.octets())),
        };
        let head = [family, prefix, IFA_F_NODAD as u8, 0];
        self.request(RTM_NEWADDR, &[&head, &self.index.to_ne_bytes(), &address])
    }

    fn add_default_route(&self, family: u8, via: &[u8]) -> Result<()> {
        let head = [family, 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, 0, RTN_UNICAST, 0, 0, 0, 0];
        self.request(RTM_NEWROUTE, &[&head, &attribute(RTA_OIF, &self.index.to_ne_bytes()), via])
    }

    fn request(&self, kind: u16, parts: &[&[u8]]) -> Result<()> {
        let body = parts.concat();
        let flags = (NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE) as u16;
        let len = (16 + body.len() as u32).to_ne_bytes();
        let message =
            [&len[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
        rustix::io::write(&self.socket, &message)?;
        // The acknowledgement's header is followed by the error's number, negated.
        let mut reply = [[0; 4]; 5];
        rustix::io::read(&self.socket, reply.as_flattened_mut())?;
        match i32::from_ne_bytes(reply[4]) {
            0 => Ok(()),
            error => Err(Error::from_raw_os_error(-error)),
        }
    }
}

/// `value` is a multiple of four bytes long.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}
