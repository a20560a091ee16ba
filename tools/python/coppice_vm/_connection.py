"""One request to the monitor: HTTP, and the frames that follow an upgrade.

Each request has a connection to itself, since hanging up is what cancels a call. A connection
to a gateway serves another request once its reply has been read to the end.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from enum import IntEnum
from typing import Any

from . import _idle
from ._address import Address, Gateway
from ._dial import dial
from ._encoding import Json
from ._errors import CoppiceError, MonitorUnavailable, OverBudget, from_fault, from_status
from ._wire import PIECE, Wire

_LONGEST_LINE = 16 << 10
_FRAME = struct.Struct(">BI")


class Frame(IntEnum):
    STDIN = 0
    STDOUT = 1
    STDERR = 2
    END = 3
    RESIZE = 4
    SIGNAL = 5
    DISPLAY = 6


class Connection:
    def __init__(self, address: Address, wire: Wire) -> None:
        self._address = address
        self._wire = wire
        self._received = bytearray()
        self._headers: dict[str, str] = {}
        self._status = 0
        self._upgrading = False
        self._sent_whole = False
        self._read_whole = False

    @staticmethod
    async def open(address: Address) -> Connection:
        idle = _idle.take(address) if isinstance(address, Gateway) else None
        try:
            return Connection(address, idle or await dial(address))
        except OSError as error:
            why = error.strerror or error
            raise MonitorUnavailable(f"the monitor at {address} cannot be reached: {why}") from None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *error: object) -> None:
        if isinstance(self._address, Gateway) and self._is_reusable():
            _idle.keep(self._address, self._wire)
        else:
            self.close()

    def close(self) -> None:
        self._wire.close()

    def is_quiet(self) -> bool:
        return self._wire.is_quiet()

    def push(self) -> None:
        self._wire.push()

    async def flush(self) -> bool:
        return await self._wire.flush()

    async def send(
        self, method: str, target: str, body: Json | bytes = b"", *, upgrade: bool = False
    ) -> None:
        if isinstance(body, dict):
            given = {name: value for name, value in body.items() if value is not None}
            body = json.dumps(given).encode()
        extra = ["Connection: Upgrade", "Upgrade: coppice-stream"] if upgrade else []
        self._upgrading = upgrade
        self._begin(method, target, f"Content-Length: {len(body)}", *extra)
        self._wire.post(body)
        self._sent_whole = await self.flush()

    async def send_pieces(self, target: str, pieces: Iterable[bytes]) -> None:
        """A PUT in constant memory. If `pieces` raises, the monitor sees that it was cut short."""
        self._begin("PUT", target, "Transfer-Encoding: chunked")
        for piece in filter(None, pieces):
            self._wire.post(b"%x\r\n%b\r\n" % (len(piece), piece))
            if not await self.flush():
                return  # The reply says why.
        self._wire.post(b"0\r\n\r\n")
        self._sent_whole = await self.flush()

    async def await_reply(self) -> None:
        await self._need(1)

    async def read_head(self, *, of_file: bool = False) -> None:
        """Reads up to the reply's body, or raises the error that it is."""
        await self._read_one_head()
        while self._status < 200 and self._status != 101:
            await self._read_one_head()
        if self._status >= 300:
            raise await self._refusal(of_file=of_file)
        if self._upgrading and self._status != 101:
            raise self._broken("did not switch to a stream: a proxy must pass on `Upgrade`")
        self._read_whole = self._status == 204

    async def read_reply(self, *, of_file: bool = False) -> Any:
        await self.read_head(of_file=of_file)
        return await self._json()

    async def body(self) -> AsyncGenerator[bytes, None]:
        if self._status == 204:
            return
        chunked = self._headers.get("transfer-encoding", "").lower() == "chunked"
        while True:
            size = await self._chunk_size() if chunked else self._content_length()
            left = size
            while left:
                await self._need(1)
                piece = self._take(min(left, PIECE))
                left -= len(piece)
                yield piece
            if not (chunked and size):
                break
            await self._line()
        if chunked:
            await self._fields()
        self._read_whole = True

    def post_frame(self, kind: Frame, payload: bytes = b"") -> None:
        self._wire.post(_FRAME.pack(kind, len(payload)), payload)

    async def frame(self) -> tuple[int, bytes]:
        """Takes nothing until it is whole, so the wait can be cancelled and begun again."""
        await self._need(_FRAME.size)
        kind, length = _FRAME.unpack_from(self._received)
        await self._need(_FRAME.size + length)
        return kind, self._take(_FRAME.size + length)[_FRAME.size :]

    def _begin(self, method: str, target: str, *headers: str) -> None:
        if isinstance(gateway := self._address, Gateway):
            target = gateway.prefix + target
            own = [f"Host: {gateway.authority}", f"Authorization: Bearer {gateway.key}"]
        else:
            own = ["Host: localhost"]
        lines = [f"{method} {target} HTTP/1.1", *own, *headers, "", ""]
        self._wire.post("\r\n".join(lines).encode())

    def _is_reusable(self) -> bool:
        # After a refusal, the gateway may have left some of the request unread.
        succeeded = 200 <= self._status < 300
        closing = "close" in self._headers.get("connection", "").lower()
        whole = self._sent_whole and self._read_whole
        return succeeded and whole and not (closing or self._received)

    async def _read_one_head(self) -> None:
        found = re.match(r"HTTP/1\.([01]) (\d{3})", await self._line())
        if not found:
            raise self._broken("does not speak HTTP")
        self._status = int(found[2])
        self._headers = await self._fields()
        if found[1] == "0":
            self._headers["connection"] = "close"

    async def _fields(self) -> dict[str, str]:
        fields = {}
        while line := await self._line():
            name, _, value = line.partition(":")
            fields[name.lower()] = value.strip()
        return fields

    async def _refusal(self, *, of_file: bool) -> CoppiceError:
        fault = None
        with suppress(MonitorUnavailable):
            fault = await self._json()
        if isinstance(fault, dict) and "fault_message" in fault:
            error = from_fault(fault, of_file=of_file)
        else:
            # A proxy's page is not quoted, since it may repeat the request and its key.
            what = f"answered {self._status}, and is not Coppice's"
            error = from_status(self._status, f"the server at {self._address} {what}")
        wait = self._headers.get("retry-after", "")
        if isinstance(error, OverBudget) and wait.isdecimal():
            error.retry_after = float(wait)
        return error

    def _content_length(self) -> int:
        length = self._headers.get("content-length", "")
        if not length.isdecimal():
            # Such a body could be cut short with no sign of it.
            raise self._broken("sent a reply with no length")
        return int(length)

    async def _chunk_size(self) -> int:
        found = re.match(r"[0-9a-fA-F]+", await self._line())
        if not found:
            raise self._broken("does not speak HTTP")
        return int(found[0], 16)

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
                more = await self._wire.receive()
            except OSError as error:
                if error.errno is None:
                    raise  # Not the socket's, but a signal handler's `TimeoutError`.
                more = b""
            if not more:
                raise self._broken("closed the connection before its reply was whole")
            self._received += more

    def _take(self, count: int) -> bytes:
        taken = bytes(self._received[:count])
        del self._received[:count]
        return taken

    def _broken(self, what: str) -> MonitorUnavailable:
        return MonitorUnavailable(f"the monitor at {self._address} {what}")


def ending(payload: bytes) -> Json:
    """The reply in a stream's last frame, or the error that is there instead."""
    reply: Json = json.loads(payload)
    if "fault_message" in reply:
        raise from_fault(reply)
    return reply
