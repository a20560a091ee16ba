"""What runs in a sandbox: calls, cells, tools and background processes."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from . import _encoding as encode
from ._cells import OnDisplay, OnOutput, follow
from ._encoding import AnyPath, Command, Json, Strings, route
from ._files import Files
from ._streams import AsyncProcess, AsyncStream
from ._transaction import Transaction, judge
from ._values import (
    CodeResult,
    Limits,
    ProcessInfo,
    Result,
    ToolResult,
    load,
)
from ._waiting import opening

R = TypeVar("R", bound=Result)

# More input than this is streamed, since a request has a limit.
_LONGEST_STDIN = 1 << 20
# The monitor's own limit on the output of a call that does not stream.
_ENDLESS_OUTPUT = 256 << 20


class Calls(Files):
    _transactions: list[Transaction]

    async def run(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        env: Strings | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
        atomic: bool = False,
        check: bool = False,
        ok_exit_codes: Sequence[int] = (),
    ) -> Result:
        """Runs a string in the shell, or a list as a program and its arguments.

        If it fails, `atomic` rolls the whole sandbox back, and `check` raises `CallFailed`.
        `ok_exit_codes` are those besides 0 that are no failure, such as [1] for grep.
        """
        call = encode.call_fields(command, env, cwd, user, timeout, limits) | encode.atomic(atomic)
        call |= encode.ok_exit_codes(ok_exit_codes)
        data = None if stdin is None else encode.to_bytes(stdin)

        async def whole() -> Result:
            if data is None or len(data) <= _LONGEST_STDIN:
                body = call | {"stdin": encode.to_base64(data), "encoding": "base64"}
                return encode.result_of(Result, await self._post("exec", body))
            if call.setdefault("limits", {}).get("output_bytes") is None:
                call["limits"]["output_bytes"] = _ENDLESS_OUTPUT
            stream = await self._stream(self._route("exec"), call | {"interactive": True})
            stream._post_input(data, last=True)
            return await stream.wait()

        return await self._judge(whole(), check)

    async def run_code(
        self,
        code: str,
        *,
        language: Literal["python", "javascript", "node"] = "python",
        timeout: float | None = None,
        atomic: bool = False,
        check: bool = False,
        on_output: OnOutput | None = None,
        on_display: OnDisplay | None = None,
    ) -> CodeResult:
        """Runs a cell, in an interpreter whose state is checkpointed and forked with the rest.

        `on_output` and `on_display` hear of what it puts out while it runs.
        """
        limit = encode.milliseconds(timeout)
        body = {"code": code, "language": language, "timeout_ms": limit} | encode.atomic(atomic)

        async def cell() -> CodeResult:
            if on_output or on_display:
                connection = await self.monitor._upgrade(self._route("code"), body)
                return await follow(connection, on_output, on_display)
            return encode.code_result(await self._post("code", body))

        return await self._judge(cell(), check)

    async def tool(
        self,
        name: str,
        input: str | bytes | Mapping[str, Any] | Sequence[Any] = b"",
        *,
        fork: bool = False,
        check: bool = False,
    ) -> ToolResult:
        """Calls a tool of the monitor's policy. A mapping or a list is sent as JSON.

        With `fork` it runs in a throwaway fork.
        """
        raw = isinstance(input, str | bytes | bytearray)
        body = encode.to_bytes(input if raw else json.dumps(input))  # type: ignore[arg-type]
        target = self._route("tools", name, encoding="base64", fork="true" if fork else None)

        async def call() -> ToolResult:
            return encode.result_of(ToolResult, await self.monitor._request("POST", target, body))

        return await self._judge(call(), check)

    @opening
    async def stream(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        interactive: bool = False,
        tty: bool | tuple[int, int] = False,
        env: Strings | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
        atomic: bool = False,
        ok_exit_codes: Sequence[int] = (),
    ) -> AsyncStream:
        """As `run`, but the output comes as it is written, and has no limit.

        With `interactive` its input stays open. `tty` gives it a terminal, of (rows, columns).
        """
        call = encode.call_fields(command, env, cwd, user, timeout, limits, tty)
        call |= encode.atomic(atomic) | {"interactive": interactive or stdin is not None}
        call |= encode.ok_exit_codes(ok_exit_codes)
        data = None if stdin is None else encode.to_bytes(stdin)
        stream = await self._stream(self._route("exec"), call)
        if data is not None:
            stream._post_input(data, last=not interactive)
        return stream

    async def spawn(
        self,
        command: Command,
        *,
        stdin: str | bytes | None = None,
        interactive: bool = False,
        tty: bool | tuple[int, int] = False,
        env: Strings | None = None,
        cwd: AnyPath | None = None,
        user: str | None = None,
        timeout: float | None = None,
        limits: Limits | None = None,
        name: str | None = None,
        wait_port: int | None = None,
    ) -> AsyncProcess:
        """Starts a call in the background, and returns at once, or when `wait_port` is open.

        A program that cannot start raises `BadRequest`. `name` is for `process` to find it by.
        """
        call = encode.call_fields(command, env, cwd, user, timeout, limits, tty)
        call |= {"interactive": interactive, "stdin": encode.to_base64(stdin), "encoding": "base64"}
        process = AsyncProcess(self, (await self._post("processes", call | {"name": name}))["id"])
        if wait_port is not None:
            await process.wait_for_port(wait_port)
        return process

    async def wait_for_port(self, port: int, timeout: float | None = None) -> None:
        """Waits until something listens on a TCP port, by default for 30 s, or raises `WrongState`."""
        body = {"timeout_ms": encode.milliseconds(timeout)}
        await self.monitor._request("POST", self._route("ports", port, "wait"), body)

    async def processes(self) -> list[ProcessInfo]:
        """Its background processes and running calls, oldest first."""
        reply = await self.monitor._request("GET", self._route("processes"))
        return [load(ProcessInfo, process) for process in reply["processes"]]

    def process(self, id: int | str) -> AsyncProcess:
        """The process with this id or name. It may have been started before a fork, or by another."""
        return AsyncProcess(self, id)

    def _route(self, *rest: str | int, **query: object) -> str:
        return route("sandboxes", self.id, *rest, **query)

    async def _post(self, action: str, body: Json) -> Any:
        return await self.monitor._request("POST", self._route(action), body)

    async def _stream(self, target: str, body: Json) -> AsyncStream:
        transaction = self._innermost()
        try:
            connection = await self.monitor._upgrade(target, body)
            return AsyncStream(connection, transaction, visitor=target.endswith("/attach"))
        except BaseException as error:
            if transaction:
                transaction.fail(error)
            raise

    def _judge(self, call: Awaitable[R], check: bool) -> Awaitable[R]:
        return judge(call, self._innermost(), check)

    def _innermost(self) -> Transaction | None:
        open_ones = self._transactions.copy()
        return next((t for t in reversed(open_ones) if t._owner is open_ones[0]._owner), None)
