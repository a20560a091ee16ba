"""In the guest: for each number that is typed, sends MiBs of that byte and takes as many back."""

import mmap
import os
import socket
import sys

MIB = 1 << 20
target, port, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
is_disk = target.startswith("/dev/")
if is_disk:
    device = os.open(target, os.O_RDWR | os.O_DIRECT)
else:
    peer = socket.socket(socket.AF_VSOCK if target == "vsock" else socket.AF_INET)
    peer.connect((socket.VMADDR_CID_HOST if target == "vsock" else target, port))
    device = peer.fileno()
# Direct I/O needs whole pages.
out, back = mmap.mmap(-1, MIB), mmap.mmap(-1, MIB)

answer = "ready"
while True:
    out[:] = bytes([int(input(answer + "\n%%"))]) * MIB
    for move, chunk in (os.writev, out), (os.readv, back):
        if is_disk:
            os.lseek(device, 0, os.SEEK_SET)
        moved = 0
        while moved < count * MIB and (
            size := move(device, [memoryview(chunk)[moved % MIB :]])
        ):
            moved += size
    answer = f"{moved} {back[0] if back[:] == out[:] else None}"
