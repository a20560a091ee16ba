"""In the guest: sends much to the echo, in many ways at once, and checks what comes back."""

import os
import socket
import threading
import time

ECHO = ("index.test", 7)
BLOCK = os.urandom(100_003)
whole = []


def stream(blocks, pause):
    peer = socket.create_connection(ECHO)

    def send():
        for _ in range(blocks):
            peer.sendall(BLOCK)
        peer.shutdown(socket.SHUT_WR)

    threading.Thread(target=send).start()
    time.sleep(pause)
    replies = peer.makefile("rb")
    if all(replies.read(len(BLOCK)) == BLOCK for _ in range(blocks)):
        whole.append(replies.read() == b"")


# More than get large buffers, and one that fills every buffer on its way before it reads.
plans = [(160, 2)] + [(5, 0.5)] * 24
threads = [threading.Thread(target=stream, args=plan) for plan in plans]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert whole == [True] * len(plans), whole

with socket.socket(type=socket.SOCK_DGRAM) as udp:
    udp.connect(ECHO)
    for size in (0, 1, 60_000):
        udp.send(BLOCK[:size])
        assert udp.recv(1 << 16) == BLOCK[:size]
    # The first is allowed, but nothing listens there.
    for refused in (("index.test", 9), ("203.0.113.2", 7)):
        udp.connect(refused)
        udp.send(b"?")
        try:
            raise SystemExit(udp.recv(1))
        except ConnectionRefusedError:
            pass
print("whole")
