"""Wires to gateways that wait for another request, which then needs no handshake."""

from __future__ import annotations

import time

from ._address import Gateway
from ._wire import Wire, lock

_MOST = 16
# Far below the gateway's 60 s: a request that crosses its hang-up fails, and is not sent again.
_LONGEST_WAIT = 15.0

# Oldest first. A forked child finds its parent's closed.
_idle: list[tuple[Gateway, Wire, float]] = []


def keep(gateway: Gateway, wire: Wire) -> None:
    with lock:
        _idle.append((gateway, wire, time.monotonic() + _LONGEST_WAIT))
        if len(_idle) > _MOST:
            _idle.pop(0)[1].close()


def take(gateway: Gateway) -> Wire | None:
    with lock:
        for index in reversed(range(len(_idle))):
            owner, wire, expiry = _idle[index]
            if time.monotonic() > expiry or not wire.is_quiet():
                del _idle[index]
                wire.close()
            elif owner == gateway:
                del _idle[index]
                return wire
    return None
