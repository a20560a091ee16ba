"""Calls whose input and output flow while they run, and processes in the background."""

from __future__ import annotations

import codecs
import struct
from collections import deque
from contextlib import suppress
from signal import SIGTERM
from typing import TYPE_CHECKING, Literal

from ._connection import Connection, Frame, ending
from ._encoding import Json, milliseconds, result_of, result_with, to_bytes
from ._errors import CallFailed, Cancelled, CoppiceError, NotFound, StillRunning
from ._transaction import Transaction, judge
from ._values import Logs, Output, ProcessInfo, Result, load
from ._waiting import opening

if TYPE_CHECKING:
    from ._calls import Calls

# As much of each stream as the monitor puts in a reply.
_KEPT = 8 << 20
_SOURCES: dict[int, Literal["stdout", "stderr"]] = {Frame.STDOUT: "stdout", Frame.STDERR: "stderr"}


class AsyncStream:
    """A call under way. Iterate over it for its output. Closing it early kills the call.

    One thread or task may read while others write.
    """

    def __init__(
        self, connection: Connection, transaction: Transaction | None, *, visitor: bool
    ) -> None:
        self._connection, self._transaction, self._visitor = connection, transaction, visitor
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {source: decoder("replace") for source in _SOURCES.values()}
        self._unread: deque[Output] = deque()
        self._end: Json | CoppiceError | None = None
        self._result: Result | None = None

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Output:
        while self._end is None and not self._unread:
            await self._advance()
        if self._unread:
            return self._unread.popleft()
        if isinstance(self._end, CoppiceError):
            raise self._end
        raise StopAsyncIteration

    async def wait(self, *, check: bool = False) -> Result:
        """Waits for the end. The result has the output that was not read, up to 8 MiB of each."""
        return await judge(self._collect(), self._transaction, check)

    async def write(self, data: str | bytes) -> None:
        """Gives input to an `interactive` call. As with a pipe, it waits while the call is behind.

        What is written after the call's end is dropped.
        """
        self._post_input(to_bytes(data))
        await self._connection.flush()

    async def close_stdin(self) -> None:
        """Ends its input. On a terminal this types Control-D."""
        await self._send(Frame.STDIN, b"")

    async def signal(self, number: int = SIGTERM) -> None:
        """Signals all its processes."""
        await self._send(Frame.SIGNAL, bytes([number]))

    async def resize(self, rows: int, cols: int) -> None:
        """Changes the size of its terminal."""
        await self._send(Frame.RESIZE, struct.pack(">HH", rows, cols))

    def close(self) -> None:
        """Kills the call if it still runs. A process that was attached to is only let go."""
        if self._end is None:
            self._end = Cancelled("the stream was closed before its call ended")
            if self._transaction and not self._visitor:
                self._transaction.fail(self._end)
        self._connection.close()

    def _post_input(self, data: bytes, *, last: bool = False) -> None:
        # An empty frame ends the input, and no frame holds 4 GiB.
        for start in range(0, len(data), 1 << 30):
            self._connection.post_frame(Frame.STDIN, data[start : start + (1 << 30)])
        if last:
            self._connection.post_frame(Frame.STDIN)
        self._connection.push()

    async def _send(self, kind: Frame, payload: bytes) -> None:
        self._connection.post_frame(kind, payload)
        await self._connection.flush()

    async def _advance(self) -> None:
        try:
            kind, payload = await self._connection.frame()
            if source := _SOURCES.get(kind):
                self._unread.append(Output(source, payload, self._decoders[source].decode(payload)))
            elif kind == Frame.END:
                self._conclude(ending(payload))
        except CoppiceError as error:
            if self._end is None:
                self._conclude(error)

    def _conclude(self, end: Json | CoppiceError) -> None:
        self._end = end
        self._connection.close()
        for source, decoder in self._decoders.items():
            if rest := decoder.decode(b"", final=True):
                self._unread.append(Output(source, b"", rest))
        if self._transaction is None:
            return
        if isinstance(end, CoppiceError):
            self._transaction.fail(end)
        elif not ((result := result_with(Result, end, b"", b"")).ok or result.stopped):
            self._transaction.fail(CallFailed(result))

    async def _collect(self) -> Result:
        if self._result is None:
            kept, dropped = {source: bytearray() for source in _SOURCES.values()}, False
            async with self:
                async for output in self:
                    room = _KEPT - len(kept[output.source])
                    kept[output.source] += output.data[:room]
                    dropped |= len(output.data) > room
            assert isinstance(self._end, dict)
            reply = self._end | {"truncated": dropped or self._end["truncated"]}
            self._result = result_with(Result, reply, bytes(kept["stdout"]), bytes(kept["stderr"]))
        return self._result


class AsyncProcess:
    """A call in the background. It has the same `id` after a rollback, and in every fork."""

    def __init__(self, sandbox: Calls, id: int | str) -> None:
        self._sandbox = sandbox
        self.id = id

    def __repr__(self) -> str:
        return f"<process {self.id} of {self._sandbox.id}>"

    @opening
    async def attach(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> AsyncStream:
        """Feeds its input, and reads its output: from the start, or after so many bytes."""
        body = {"stdout_offset": stdout_offset, "stderr_offset": stderr_offset}
        return await self._sandbox._stream(self._route("attach"), body)

    async def wait(self, timeout: float | None = None, *, check: bool = False) -> Result:
        """Waits for its end. After `timeout` seconds it runs on, and this raises `StillRunning`."""
        return await self._sandbox._judge(self._wait(timeout), check)

    async def logs(self) -> Logs:
        """What it has written so far, even if a rollback has undone that."""
        reply = await self._sandbox.monitor._request("GET", self._route("logs"))
        return load(Logs, reply, process=reply["process"] and load(ProcessInfo, reply["process"]))

    async def wait_for_port(self, port: int, timeout: float | None = None) -> None:
        """As the sandbox's, but it raises at once if this process ends, and quotes its output."""
        body = {"timeout_ms": milliseconds(timeout), "process": str(self.id)}
        target = self._sandbox._route("ports", port, "wait")
        await self._sandbox.monitor._request("POST", target, body)

    async def signal(self, number: int = SIGTERM) -> None:
        """Signals it, and all that it started."""
        await self._sandbox.monitor._request("POST", self._route("signal"), {"signal": number})

    async def kill(self) -> None:
        """Kills it and all that it started, if they still run, and forgets it."""
        with suppress(NotFound):
            await self._sandbox.monitor._request("DELETE", self._route())

    async def _wait(self, timeout: float | None) -> Result:
        body = {"timeout_ms": milliseconds(timeout), "encoding": "base64"}
        reply = await self._sandbox.monitor._request("POST", self._route("attach"), body)
        result = result_of(Result, reply)
        if not result.timed_out or timeout is None:
            return result
        for process in await self._sandbox.processes():
            if self.id in (process.id, process.name) and process.exit_code is None:
                error = StillRunning(f"process {self.id} has not ended after {timeout} s")
                error.result = result
                raise error
            if self.id in (process.id, process.name):
                # The limit that passed was its own, or else it has ended since.
                return await self._wait(None)
        return result

    def _route(self, *rest: str) -> str:
        return self._sandbox._route("processes", self.id, *rest)
