"""A socket that threads and tasks can share, and that a forked child does not keep."""

from __future__ import annotations

import os
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ._waiting import poll, ready

PIECE = 256 << 10

# Never held across a wait.
lock = threading.RLock()
_wires: weakref.WeakSet[Wire] = weakref.WeakSet()


class Wire:
    """One may read while others write, and anyone may close it."""

    def __init__(self, make: Callable[[], socket.socket]) -> None:
        self._unsent: deque[memoryview] = deque()
        self._waiting = 0
        self._reading = threading.Lock()
        self._closed = self._refused = False
        with lock:
            self.socket = make()
            _wires.add(self)
        self.socket.setblocking(False)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self.socket.close()

    def post(self, *pieces: bytes) -> None:
        """Queues bytes, which go out in order during a `flush` or a `receive`."""
        with lock:
            self._unsent.extend(memoryview(piece) for piece in pieces if piece)

    async def flush(self) -> bool:
        """Sends what is queued. Returns False if the peer takes no more."""
        with self._kept_open():
            while self.push():
                await ready(self.socket, write=True)
        return not (self._refused or self._closed)

    async def receive(self, deadline: float | None = None) -> bytes:
        """The next bytes to arrive, or none at the end."""
        if not self._reading.acquire(blocking=False):
            raise RuntimeError("another thread or task is already reading this")
        try:
            with self._kept_open():
                while not self._closed:
                    await ready(self.socket, read=True, write=self.push(), deadline=deadline)
                    with suppress(BlockingIOError):
                        return self.socket.recv(PIECE)
            return b""
        finally:
            self._reading.release()

    def is_quiet(self) -> bool:
        """Whether it is open at both ends, with nothing to read."""
        with lock:
            return not (self._closed or poll(self.socket, read=True, write=False, timeout=0))

    def stop_sending(self) -> None:
        with lock, suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        """Hangs up, which wakes whoever waits. With `reset`, a TCP peer gets an error instead."""
        with self._kept_open(), lock, suppress(OSError):
            self._closed = True
            if reset:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                self.socket.shutdown(socket.SHUT_RDWR)

    def push(self) -> bool:
        """Sends what fits, and returns whether more is left."""
        with lock:
            while self._unsent and not (self._refused or self._closed):
                try:
                    sent = self.socket.send(self._unsent[0], getattr(socket, "MSG_NOSIGNAL", 0))
                except BlockingIOError:
                    return True
                except OSError:
                    self._refused = True
                else:
                    self._unsent[0] = self._unsent[0][sent:]
                    if not self._unsent[0]:
                        self._unsent.popleft()
            self._unsent.clear()
            return False

    @contextmanager
    def _kept_open(self) -> Iterator[None]:
        """The descriptor's number must not pass to another file while someone waits on it."""
        with lock:
            self._waiting += 1
        try:
            yield
        finally:
            with lock:
                self._waiting -= 1
                if self._closed and not self._waiting:
                    self.socket.close()


def _disown() -> None:
    """A child's copies would keep its parent's calls and leases alive after the parent's death."""
    for wire in _wires:
        wire._closed = True
        wire.socket.close()
    lock.release()


os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_disown)
