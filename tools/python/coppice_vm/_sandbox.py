"""A sandbox: its life, its calls and its moves on the tree."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

from . import _encoding as encode
from ._encoding import AnyPath, Command, Json, Network, Strings, route
from ._errors import MonitorUnavailable, NotFound
from ._files import Files
from ._monitor import AsyncMonitor
from ._ports import Forward
from ._streams import AsyncProcess, AsyncStream
from ._transaction import Transaction, judge
from ._values import (
    AuditEntry,
    Checkpoint,
    CodeResult,
    Limits,
    ProcessInfo,
    Result,
    Rollback,
    SandboxInfo,
    Snapshot,
    ToolResult,
    Tree,
    load,
)
from ._waiting import insist, opening

R = TypeVar("R", bound=Result)

# More input than this is streamed, since a request has a limit.
_LONGEST_STDIN = 1 << 20
# The monitor's own limit on the output of a call that does not stream.
_ENDLESS_OUTPUT = 256 << 20


class AsyncSandbox(Files):
    """A Linux microVM. Get one from `create`, `connect` or `fork`.

    Times are in seconds. Sizes are in MiB, or written like "2G". Cancelling a call kills it.
    """

    def __init__(self, monitor: AsyncMonitor, id: str, *, owned: bool = False) -> None:
        self.monitor, self.id = monitor, id
        # By process, since a forked child may leave its parent's `with` too.
        self._owner = os.getpid() if owned else None
        self._forwards: weakref.WeakSet[Forward] = weakref.WeakSet()
        self._transactions: list[Transaction] = []

    def __repr__(self) -> str:
        return f"<sandbox {self.id}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncSandbox, (self.monitor, self.id)

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *error: object) -> None:
        """Deletes it, if this process made it and has not detached it."""
        self._close_forwards()
        if self._owner == os.getpid():
            # A monitor that is out of reach has seen the lease end.
            with suppress(MonitorUnavailable):
                await insist(self.delete())

    @staticmethod
    @opening
    async def create(
        image: str | None = None,
        *,
        snapshot: Checkpoint | str | None = None,
        cpus: int | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
        env: Strings | None = None,
        network: Network | None = None,
        name: str | None = None,
        labels: Strings | None = None,
        ttl: float | None = None,
        detached: bool = False,
        socket: AnyPath | None = None,
    ) -> AsyncSandbox:
        """Makes a sandbox from an image or a snapshot, and starts a monitor if none runs.

        Unless it is `detached`, it ends with its `with` block, or else with this process.
        `network` is "none", "open", or a list of the hosts and CIDRs that it may reach.
        """
        body = encode.tag_fields(name, labels, ttl) | {
            "image": image,
            "snapshot": encode.snapshot_id(snapshot),
            "vcpus": cpus,
            "memory_mib": encode.mebibytes(memory),
            "disk_mib": encode.mebibytes(disk),
            "env": dict(env) if env else None,
            "network": encode.network_field(network),
        }
        monitor = AsyncMonitor(socket)
        await monitor._start()
        body["lease"] = None if detached else await monitor._lease()
        reply = await monitor._make(route("sandboxes"), body, partial(_discard, monitor))
        return AsyncSandbox(monitor, reply["id"], owned=not detached)

    @staticmethod
    @opening
    async def connect(id: str, *, socket: AnyPath | None = None) -> AsyncSandbox:
        """Finds a sandbox by its id or name. Leaving a `with` block does not delete this one."""
        monitor = AsyncMonitor(socket)
        return AsyncSandbox(monitor, (await monitor._ask("GET", route("sandboxes", id)))["id"])

    async def info(self) -> SandboxInfo:
        """Describes it as it is now."""
        return load(SandboxInfo, await self.monitor._request("GET", self._route()))

    async def detach(self) -> None:
        """Lets it outlive this process, and its `with` block."""
        await self.monitor._request("DELETE", self._route("lease"))
        self._owner = None

    async def delete(self) -> None:
        """Ends it, if it still exists. The checkpoints that this process took stay."""
        self._close_forwards()
        with suppress(NotFound):
            await self.monitor._request("DELETE", self._route())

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
    ) -> Result:
        """Runs a string in the shell, or a list as a program and its arguments.

        If it fails, `atomic` rolls the whole sandbox back, and `check` raises `CallFailed`.
        """
        call = encode.call_fields(command, env, cwd, user, timeout, limits) | {"atomic": atomic}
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
    ) -> CodeResult:
        """Runs a cell, in an interpreter whose state is checkpointed and forked with the rest."""
        limit = encode.milliseconds(timeout)
        body = {"code": code, "language": language, "timeout_ms": limit, "atomic": atomic}

        async def cell() -> CodeResult:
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
    ) -> AsyncStream:
        """As `run`, but the output comes as it is written, and has no limit.

        With `interactive` its input stays open. `tty` gives it a terminal, of (rows, columns).
        """
        call = encode.call_fields(command, env, cwd, user, timeout, limits, tty)
        call |= {"atomic": atomic, "interactive": interactive or stdin is not None}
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
    ) -> AsyncProcess:
        """Starts a call in the background, and returns at once."""
        call = encode.call_fields(command, env, cwd, user, timeout, limits, tty)
        call |= {"interactive": interactive, "stdin": encode.to_base64(stdin), "encoding": "base64"}
        return AsyncProcess(self, (await self._post("processes", call))["id"])

    async def processes(self) -> list[ProcessInfo]:
        """Its background processes and running calls, oldest first."""
        reply = await self.monitor._request("GET", self._route("processes"))
        return [load(ProcessInfo, process) for process in reply["processes"]]

    def process(self, id: int) -> AsyncProcess:
        """The process with this id, which may have been started before a fork, or by another."""
        return AsyncProcess(self, id)

    def forward(
        self, port: int, *, local_port: int = 0, host: str = "127.0.0.1", public: bool = False
    ) -> Forward:
        """Makes the guest's `localhost:port` reachable here, by default on any free port.

        Only this user and root can connect, unless it is `public` or `host` is not loopback.
        """
        if not 0 < port < 1 << 16:
            raise ValueError(f"a port is from 1 to 65535, not {port!r}")
        dial = partial(self.monitor._upgrade, self._route("ports", port))
        self._forwards.add(forward := Forward((host, local_port), dial, public=public))
        return forward

    async def set_network(self, network: Network, *, add: bool = False) -> None:
        """Changes what it may reach, or with `add` widens that. No rollback changes it back."""
        body = {"network": encode.network_field(network), "add": add}
        await self.monitor._request("PUT", self._route("network"), body)

    async def audit(self, *, limit: int | None = None) -> list[AuditEntry]:
        """What its tools and its network were lately denied, oldest first."""
        return await self.monitor.audit(self.id, limit=limit)

    async def checkpoint(
        self,
        name: str | None = None,
        *,
        labels: Strings | None = None,
        ttl: float | None = None,
        persist: bool = False,
    ) -> Checkpoint:
        """Takes a snapshot of its memory, disk and processes.

        One with no name that is not persisted goes once this process has ended, and so have the
        sandboxes that used it.
        """
        body = encode.tag_fields(name, labels, ttl) | {"lease": await self.monitor._lease()}
        reply = await self._post("checkpoint", body)
        if persist:
            await self.persist(reply["id"])
        return load(Checkpoint, reply)

    async def rollback(self, snapshot: Checkpoint | str | None = None) -> Rollback:
        """Goes to any snapshot; by default to the last that it took or went to.

        Calls under way raise `InterruptedByRollback`.
        """
        target = encode.snapshot_id(snapshot)
        return load(Rollback, await self._post("rollback", {"snapshot": target}))

    async def fork(
        self,
        count: int = 1,
        *,
        name: str | None = None,
        labels: Strings | None = None,
        ttl: float | None = None,
        suspended: bool = False,
        detached: bool = False,
    ) -> list[AsyncSandbox]:
        """Makes `count` copies that go on from here, or none. Each has a life of its own."""
        body = encode.tag_fields(name, labels, ttl) | {"count": count, "suspended": suspended}
        body["lease"] = None if detached else await self.monitor._lease()
        reply = await self.monitor._make(self._route("fork"), body, partial(_discard, self.monitor))
        return [AsyncSandbox(self.monitor, id, owned=not detached) for id in reply["sandboxes"]]

    def transaction(self) -> Transaction:
        """A block that is rolled back at its end, if it raises or any call in it fails."""
        return Transaction(self)

    async def suspend(self) -> None:
        """Gives its VM back. The next call, or connection to a port, wakes it."""
        await self._post("suspend", {})

    async def persist(self, snapshot: Checkpoint | str | None = None) -> Snapshot:
        """Makes a snapshot survive power loss; by default a new one, of the sandbox as it is."""
        if snapshot is None:
            return await self.monitor.persist(await self.checkpoint())
        target = self._route("snapshots", encode.snapshot_id(snapshot) or "")
        return await self.monitor.persist((await self.monitor._request("GET", target))["id"])

    async def tree(self) -> Tree:
        """Every snapshot and sandbox of its monitor."""
        return await self.monitor.tree()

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

    def _close_forwards(self) -> None:
        for forward in list(self._forwards):
            forward.close()


async def _discard(monitor: AsyncMonitor, reply: Json) -> None:
    """Deletes what a `create` or a `fork` made for a caller who has left."""
    for id in reply.get("sandboxes") or [reply["id"]]:
        await AsyncSandbox(monitor, id).delete()
