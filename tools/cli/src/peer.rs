//! Which user of this host is at the other end of a loopback connection.

use std::io;
use std::net::{SocketAddr, SocketAddrV4, TcpStream};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// A netlink header, and an `inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 72;
/// Where an `inet_diag_msg` has these, counting its header.
const UID_AT: usize = 80;
const INODE_AT: usize = 84;

/// `None` if the peer has closed its end, since the kernel then forgets whose that was.
pub fn user(connection: &TcpStream) -> io::Result<Option<u32>> {
    let (SocketAddr::V4(theirs), SocketAddr::V4(ours)) =
        (connection.peer_addr()?, connection.local_addr()?)
    else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let kind = SocketType::DGRAM;
    let protocol = Some(netlink::SOCK_DIAG);
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?;
    rustix::net::send(&socket, &request(theirs, ours), SendFlags::empty())?;
    let mut reply = [0; 512];
    rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;

    let word =
        |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    // With no such connection, the kernel answers with an error or with a listener on that port.
    let is_found = reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()
        && reply[22..24] == ours.port().to_be_bytes();
    Ok((is_found && word(INODE_AT) != 0).then(|| word(UID_AT)))
}

/// As in `sock_diag(7)`.
fn request(source: SocketAddrV4, destination: SocketAddrV4) -> Vec<u8> {
    let parts: [&[u8]; _] = [
        &REQUEST_BYTES.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0],
        // Any state.
        &[0xff; 4],
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &source.ip().octets(),
        &[0; 12],
        &destination.ip().octets(),
        &[0; 12],
        // Any interface, and no cookie.
        &[0; 4],
        &[0xff; 8],
    ];
    parts.concat()
}
