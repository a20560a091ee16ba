"""TLS over a wire. It works on buffers, so the wire's ways of waiting and closing still apply."""

from __future__ import annotations

import os
import socket
import ssl
from collections import deque
from collections.abc import Callable

from ._waiting import offload
from ._wire import PIECE, Wire, lock

# By the variables that OpenSSL reads to find the roots, which are slow to load.
_contexts: dict[tuple[str | None, str | None], ssl.SSLContext] = {}


async def trusting_the_system() -> ssl.SSLContext:
    roots = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if roots not in _contexts:
        _contexts[roots] = await offload(_new_context)
    return _contexts[roots]


def _new_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    # With no renegotiation, a write never has to wait for a read.
    context.options |= ssl.OP_NO_RENEGOTIATION
    return context


class TlsWire(Wire):
    def __init__(
        self, make: Callable[[], socket.socket], context: ssl.SSLContext, host: str
    ) -> None:
        super().__init__(make)
        self._plain: deque[memoryview] = deque()
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    async def begin(self, deadline: float) -> None:
        while not self._shake_hands():
            if not await self._feed(deadline):
                raise ConnectionResetError("it hung up during the TLS handshake")

    def post(self, *pieces: bytes) -> None:
        with lock:
            for piece in pieces:
                view = memoryview(piece)
                self._plain.extend(view[at : at + PIECE] for at in range(0, len(view), PIECE))

    def push(self) -> bool:
        """Encrypts only as the socket takes it, so that a large body is not held twice."""
        with lock:
            while not super().push():
                if self._refused or self._closed or not self._plain:
                    self._plain.clear()
                    return False
                try:
                    self._tls.write(self._plain.popleft())
                except ssl.SSLError:
                    self._refused = True
                self._post_records()
            return True

    async def receive(self, deadline: float | None = None) -> bytes:
        while (data := self._decrypt()) is None:
            if not await self._feed(deadline):
                return b""
        if not data:
            # The peer has ended TLS, and may leave the socket open until we hang up.
            self.close()
        return data

    def is_quiet(self) -> bool:
        with lock:
            return super().is_quiet() and not (self._incoming.pending or self._tls.pending())

    def _shake_hands(self) -> bool:
        with lock:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                return False
            finally:
                self._post_records()
        return True

    def _decrypt(self) -> bytes | None:
        """None if more must arrive first."""
        with lock:
            try:
                return b"" if self._closed else self._tls.read(PIECE)
            except ssl.SSLWantReadError:
                return None
            except ssl.SSLError:
                return b""
            finally:
                self._post_records()

    async def _feed(self, deadline: float | None) -> bool:
        records = await super().receive(deadline)
        with lock:
            self._incoming.write(records)
        return bool(records)

    def _post_records(self) -> None:
        super().post(self._outgoing.read())
