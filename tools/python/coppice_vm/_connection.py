"""One request to the monitor: HTTP, and the frames that follow an upgrade.

Each request has a connection to itself, since hanging up is what cancels a call.
"""

from __future__ import annotations

import json
import os
import re
import socket
import struct
from collections.abc import AsyncGenerator, Iterable
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

from ._encoding import Json
from ._errors import MonitorUnavailable, from_fault
from ._waiting import sleep
from ._wire import PIECE, Wire

_LONGEST_ADDRESS = 107
_LONGEST_LINE = 16 << 10
_FRAME = struct.Struct(">BI")


class Frame(IntEnum):
    STDIN = 0
    STDOUT = 1
    STDERR = 2
    END = 3
    RESIZE = 4
    SIGNAL = 5


class Connection(Wire):
    def __init__(self, path: str) -> None:
        super().__init__(lambda: socket.socket(socket.AF_UNIX))
        self._path = path
        self._received = bytearray()
        self._headers: dict[str, str] = {}

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def send(
        self, method: str, target: str, body: Json | bytes = b"", *, upgrade: bool = False
    ) -> None:
        if isinstance(body, dict):
            given = {name: value for name, value in body.items() if value is not None}
            body = json.dumps(given).encode()
        extra = ["Connection: Upgrade", "Upgrade: coppice-stream"] if upgrade else []
        await self._begin(method, target, f"Content-Length: {len(body)}", *extra)
        self.post(body)
        await self.flush()

    async def send_pieces(self, target: str, pieces: Iterable[bytes]) -> None:
        """A PUT in constant memory. If `pieces` raises, the monitor sees that it was cut short."""
        await self._begin("PUT", target, "Transfer-Encoding: chunked")
        for piece in filter(None, pieces):
            self.post(b"%x\r\n%b\r\n" % (len(piece), piece))
            if not await self.flush():
                return  # The reply says why.
        self.post(b"0\r\n\r\n")
        await self.flush()

    async def await_reply(self) -> None:
        await self._need(1)

    async def read_head(self, *, of_file: bool = False) -> None:
        """Reads up to the reply's body, or raises the error that it is."""
        status = 100
        while status == 100:
            found = re.match(r"HTTP/1\.[01] (\d{3})", await self._line())
            if not found:
                raise self._broken("does not speak HTTP")
            status, self._headers = int(found[1]), {}
            while line := await self._line():
                name, _, value = line.partition(":")
                self._headers[name.lower()] = value.strip()
        if status >= 300:
            fault = await self._json()
            if not (isinstance(fault, dict) and "fault_message" in fault):
                raise self._broken(f"answered {status}, and is not Coppice's")
            raise from_fault(fault, of_file=of_file)

    async def read_reply(self) -> Any:
        await self.read_head()
        return await self._json()

    async def body(self) -> AsyncGenerator[bytes, None]:
        chunked = self._headers.get("transfer-encoding") == "chunked"
        while True:
            size = await self._line() if chunked else self._headers.get("content-length", "0")
            left = whole = int(size, 16 if chunked else 10)
            while left:
                await self._need(1)
                piece = self._take(min(left, PIECE))
                left -= len(piece)
                yield piece
            if not (chunked and whole):
                return
            await self._line()

    def post_frame(self, kind: Frame, payload: bytes = b"") -> None:
        self.post(_FRAME.pack(kind, len(payload)), payload)

    async def frame(self) -> tuple[int, bytes]:
        """Takes nothing until it is whole, so the wait can be cancelled and begun again."""
        await self._need(_FRAME.size)
        kind, length = _FRAME.unpack_from(self._received)
        await self._need(_FRAME.size + length)
        return kind, self._take(_FRAME.size + length)[_FRAME.size :]

    async def _begin(self, method: str, target: str, *headers: str) -> None:
        try:
            while not self._connect():
                await sleep(0.01)
        except OSError as error:
            raise self._broken(f"cannot be reached: {error.strerror or error}") from None
        lines = [f"{method} {target} HTTP/1.1", "Host: localhost", *headers, "", ""]
        self.post("\r\n".join(lines).encode())

    def _connect(self) -> bool:
        """Returns False if the monitor's backlog is full."""
        with ExitStack() as stack:
            address = self._path
            if len(os.fsencode(address)) > _LONGEST_ADDRESS and hasattr(os, "O_PATH"):
                descriptor = os.open(address, os.O_PATH)
                stack.callback(os.close, descriptor)
                address = f"/proc/self/fd/{descriptor}"
            try:
                self.socket.connect(address)
            except BlockingIOError:
                return False
        return True

    async def _json(self) -> Any:
        text = b"".join([piece async for piece in self.body()])
        try:
            return json.loads(text) if text else None
        except ValueError:
            raise self._broken("does not answer in JSON") from None

    async def _line(self) -> str:
        while (end := self._received.find(b"\r\n")) < 0:
            if len(self._received) > _LONGEST_LINE:
                raise self._broken("does not speak HTTP")
            await self._need(len(self._received) + 1)
        return self._take(end + 2)[:-2].decode("latin-1")

    async def _need(self, count: int) -> None:
        while len(self._received) < count:
            try:
                more = await self.receive()
            except ConnectionError:
                more = b""
            if not more:
                raise self._broken("closed the connection before its reply was whole")
            self._received += more

    def _take(self, count: int) -> bytes:
        taken = bytes(self._received[:count])
        del self._received[:count]
        return taken

    def _broken(self, what: str) -> MonitorUnavailable:
        return MonitorUnavailable(f"the monitor at {self._path} {what}")


def ending(payload: bytes) -> Json:
    """The reply in a stream's last frame, or the error that is there instead."""
    reply: Json = json.loads(payload)
    if "fault_message" in reply:
        raise from_fault(reply)
    return reply
