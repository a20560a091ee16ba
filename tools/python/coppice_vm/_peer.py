"""Which user of this host is at the other end of a loopback connection. It takes Linux."""

import socket
import struct
from ipaddress import ip_address

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1


def user(connection: socket.socket) -> int | None:
    """None if the peer has closed its end, since the kernel then forgets whose that was."""
    theirs, their_port = connection.getpeername()[:2]
    ours, our_port = connection.getsockname()[:2]
    # As in sock_diag(7): in any state, on any interface, and with no cookie.
    request = struct.pack("=BBxxI", connection.family, socket.IPPROTO_TCP, 0xFFFFFFFF)
    addresses = ip_address(theirs).packed, ip_address(ours).packed
    request += struct.pack("!HH16s16s4xq", their_port, our_port, *addresses, -1)
    head = struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(head + request)
        reply = kernel.recv(512, socket.MSG_DONTWAIT)
    # With no such connection, the kernel answers with an error or with a listener on that port.
    if reply[4:6] != head[4:6] or reply[22:24] != our_port.to_bytes(2, "big"):
        return None
    uid, inode = struct.unpack_from("=II", reply, 80)
    return int(uid) if inode else None
