"""Carries connections from the host's loopback into the cluster, as a load balancer would."""

from __future__ import annotations

import contextlib
import random
import socket
import threading
from collections.abc import Callable

CONNECT_LIMIT = 2
# A peer that has vanished is given up after this long.
SILENCE_MS = 15_000


def start(descriptor: int, addresses: Callable[[], list[str]], port: int) -> None:
    listener = socket.socket(fileno=descriptor)

    def accept() -> None:
        while True:
            client, _ = listener.accept()
            threading.Thread(
                target=serve, args=(client, addresses(), port), daemon=True
            ).start()

    threading.Thread(target=accept, daemon=True).start()


def serve(client: socket.socket, addresses: list[str], port: int) -> None:
    with client:
        for address in random.sample(addresses, len(addresses)):
            try:
                server = socket.create_connection((address, port), CONNECT_LIMIT)
            except OSError:
                continue
            with server:
                join(client, server)
            return


def join(client: socket.socket, server: socket.socket) -> None:
    server.settimeout(None)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_MS)
    for end in [client, server]:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    upward = threading.Thread(target=copy, args=(client, server), daemon=True)
    upward.start()
    copy(server, client)
    upward.join()


def copy(source: socket.socket, sink: socket.socket) -> None:
    how = socket.SHUT_WR
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
    except OSError:
        how = socket.SHUT_RDWR
    with contextlib.suppress(OSError):
        sink.shutdown(how)
