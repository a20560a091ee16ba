"""Runs in a guest, as a cell. The default image has no ip, iptables or libfuse, so each function
talks to the kernel itself, and returns the text that it sent through the feature."""

import ctypes
import errno
import fcntl
import mmap
import os
import select
import socket
import stat
import struct
import threading

libc = ctypes.CDLL(None, use_errno=True)
PATIENCE = 60


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def through_bridge(text):
    """A frame goes in at one port, and comes out at the other."""
    TUNSETIFF, SIOCSIFFLAGS, SIOCBRADDBR, SIOCBRADDIF = 0x400454CA, 0x8914, 0x89A0, 0x89A2
    IFF_UP, IFF_TAP_NO_PI = 1, 0x1002
    control = socket.socket()

    def configure(target, request, name, value):
        fcntl.ioctl(target, request, struct.pack("16si20x", name, value))

    fcntl.ioctl(control, SIOCBRADDBR, b"br0".ljust(16, b"\0"))
    configure(control, SIOCSIFFLAGS, b"br0", IFF_UP)
    ports = []
    for name in (b"tap0", b"tap1"):
        ports.append(os.open("/dev/net/tun", os.O_RDWR))
        configure(ports[-1], TUNSETIFF, name, IFF_TAP_NO_PI)
        configure(control, SIOCBRADDIF, b"br0", socket.if_nametoindex(name))
        configure(control, SIOCSIFFLAGS, name, IFF_UP)
    header = bytes.fromhex("ffffffffffff 020000000001 88b5")
    # A port forwards only some time after it is up.
    for _ in range(PATIENCE * 10):
        os.write(ports[0], header + text.encode())
        while select.select([ports[1]], [], [], 0.1)[0]:
            if (frame := os.read(ports[1], 2048)).startswith(header):
                return frame.removeprefix(header).decode()
    raise TimeoutError("no frame crossed the bridge")


def attributes(*values):
    """Netlink's attributes, numbered from 1. None leaves a number out."""
    packed = b""
    for kind, value in enumerate(values, 1):
        if value is not None:
            packed += struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
    return packed


def change_nftables(*changes):
    BATCH_BEGIN, BATCH_END, NETLINK_NETFILTER, NFTABLES = 16, 17, 12, 10
    REQUEST, ACK, CREATE = 1, 4, 0x400

    def message(kind, flags, body=b""):
        body = struct.pack("!BBH", socket.AF_INET, 0, NFTABLES) + body
        return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body

    batch = [message(NFTABLES << 8 | kind, REQUEST | ACK | CREATE, body) for kind, body in changes]
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as kernel:
        kernel.send(b"".join([message(BATCH_BEGIN, REQUEST), *batch, message(BATCH_END, REQUEST)]))
        for _ in changes:
            (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
            if error:
                raise OSError(-error, os.strerror(-error))


def through_netfilter(text):
    """A connection to a closed port reaches a server, by the DNAT of iptables over nftables."""
    NEWTABLE, NEWCHAIN, NEWRULE, OUTPUT, ADDRESS_AND_PORT = 0, 3, 6, 3, 3
    server = socket.create_server(("127.0.0.1", 0))
    address, port = socket.inet_aton("127.0.0.1"), server.getsockname()[1]
    goal = struct.pack("I16s16s", ADDRESS_AND_PORT, address, address) + port.to_bytes(2, "big") * 2
    target = attributes(b"target\0", attributes(b"DNAT\0", struct.pack("!I", 1), goal))
    hook = attributes(struct.pack("!I", OUTPUT), struct.pack("!i", -100))
    change_nftables(
        (NEWTABLE, attributes(b"nat\0")),
        (NEWCHAIN, attributes(b"nat\0", None, b"out\0", hook, None, None, b"nat\0")),
        (NEWRULE, attributes(b"nat\0", b"out\0", None, attributes(target))),
    )
    with socket.create_connection(("127.0.0.9", 1), PATIENCE) as client:
        client.sendall(text.encode())
        return server.accept()[0].recv(100).decode()


def through_fuse(text):
    """A file system in which every name is a link to the text."""
    LOOKUP, READLINK, INIT = 1, 5, 26
    link = struct.pack("6Q10I", 2, len(text), *[0] * 7, stat.S_IFLNK | 0o777, 1, *[0] * 5)
    replies = {
        INIT: struct.pack("II56x", 7, 31),
        LOOKUP: struct.pack("Q32x", 2) + link,
        READLINK: text.encode(),
    }
    device = os.open("/dev/fuse", os.O_RDWR)

    def serve():
        operation = None
        while operation != READLINK:
            _, operation, unique = struct.unpack_from("IIQ", os.read(device, 1 << 17))
            body = replies.get(operation, b"")
            error = 0 if body else -errno.ENOSYS
            os.write(device, struct.pack("IiQ", 16 + len(body), error, unique) + body)

    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    checked(libc.mount(b"test", b"/mnt", b"fuse", ctypes.c_ulong(0), options))
    threading.Thread(target=serve, daemon=True).start()
    return os.readlink("/mnt/link")


def through_io_uring(text):
    """A ring of one entry writes to a pipe."""
    SETUP, ENTER, GETEVENTS, WRITE, ENTRIES_AT = 425, 426, 1, 23, 0x10000000
    parameters = ctypes.create_string_buffer(120)
    ring = checked(libc.syscall(SETUP, 1, parameters))
    (tail_at,) = struct.unpack_from("I", parameters, 44)
    queues = mmap.mmap(ring, mmap.PAGESIZE)
    entries = mmap.mmap(ring, 64, offset=ENTRIES_AT)
    reader, writer = os.pipe()
    data = ctypes.create_string_buffer(text.encode())
    struct.pack_into("B3xiqQI", entries, 0, WRITE, writer, -1, ctypes.addressof(data), len(text))
    struct.pack_into("I", queues, tail_at, 1)
    checked(libc.syscall(ENTER, ring, 1, 1, GETEVENTS, None, None))
    os.close(writer)
    return os.read(reader, 100).decode()
