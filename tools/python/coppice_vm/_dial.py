"""Opening a wire to a monitor's socket, or to a gateway."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ._address import Address, Gateway
from ._tls import TlsWire, trusting_the_system
from ._waiting import offload, ready, sleep
from ._wire import Wire

_LONGEST_PATH = 107
# Seconds for TCP and TLS together.
_CONNECT_LIMIT = 10.0
# A lease or a long call is silent. Probes keep it open through a NAT, and notice a dead peer.
# macOS calls the first of these TCP_KEEPALIVE.
_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 9}


async def dial(address: Address) -> Wire:
    if isinstance(address, Gateway):
        return await _dial_gateway(address)
    with ExitStack() as on_error:
        wire = Wire(lambda: socket.socket(socket.AF_UNIX))
        on_error.callback(wire.close)
        while not _connect_path(wire, address):
            await sleep(0.01)
        on_error.pop_all()
    return wire


def _connect_path(wire: Wire, path: str) -> bool:
    """Returns False if the monitor's backlog is full."""
    with ExitStack() as stack:
        if len(os.fsencode(path)) > _LONGEST_PATH and hasattr(os, "O_PATH"):
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            path = f"/proc/self/fd/{descriptor}"
        try:
            wire.socket.connect(path)
        except BlockingIOError:
            return False
    return True


async def _dial_gateway(gateway: Gateway) -> Wire:
    context = await trusting_the_system() if gateway.secure else None
    found = await _look_up(gateway)
    deadline = time.monotonic() + _CONNECT_LIMIT
    failure = OSError("its name has no address")
    for index, (family, _, _, _, peer) in enumerate(found):
        # An address that never answers must leave time for the others.
        share = (deadline - time.monotonic()) / (len(found) - index)
        make = partial(socket.socket, family)
        with ExitStack() as on_error:
            try:
                wire = TlsWire(make, context, gateway.host) if context else Wire(make)
                on_error.callback(wire.close)
                await _connect_tcp(wire.socket, peer, time.monotonic() + share)
            except OSError as error:
                failure = error
                continue
            if isinstance(wire, TlsWire):
                await wire.begin(deadline)
            on_error.pop_all()
            return wire
    raise failure


async def _look_up(gateway: Gateway) -> Sequence[tuple[Any, ...]]:
    look_up = partial(socket.getaddrinfo, gateway.host, gateway.port, type=socket.SOCK_STREAM)
    with suppress(socket.gaierror):
        return look_up(flags=socket.AI_NUMERICHOST)
    return await offload(look_up)


async def _connect_tcp(sock: socket.socket, peer: Any, deadline: float) -> None:
    with suppress(BlockingIOError):
        sock.connect(peer)
    await ready(sock, write=True, deadline=deadline)
    if number := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(number, os.strerror(number))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
