"""Sends the metadata service frames that are damaged at random, and more connections than it keeps."""

import random
import socket
import struct
import sys

address = socket.inet_aton(sys.argv[1])
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
wire.bind(("eth0", 0))
rng = random.Random(1)
for port in range(2000, 2600):
    segment = (
        struct.pack("!HHIIBBHHH", port, 80, 1, 0, 0x60, 2, 9999, 0, 0) + b"\2\4\5\0"
    )
    segment = bytearray(segment + b"GET /")
    for _ in range(rng.randrange(4)):
        segment[rng.randrange(len(segment))] = rng.choice(
            [0, 1, 255, rng.randrange(256)]
        )
    segment = segment[: rng.choice([len(segment), rng.randrange(len(segment))])]
    source = rng.choice(
        [b"\xa9\xfe\x4d\x09", bytes(4), b"\xff" * 4, address, rng.randbytes(4)]
    )
    header = struct.pack("!BBHIBB", 0x45, 0, 20 + len(segment), 0, 64, 6)
    total = sum(struct.unpack("!9H", header + source + address)) % 0xFFFF
    packet = header + struct.pack("!H", 0xFFFF - total) + source + address + segment
    wire.send(bytes(6) + b"\6\0\0\0\0\2" + b"\x08\0" + packet)
