"""The monitor: reaching it, holding a lease on it, and what it knows of all its sandboxes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from . import _local
from ._connection import Connection
from ._encoding import AnyPath, Json, route, snapshot_id
from ._errors import CoppiceError, MonitorUnavailable
from ._values import AuditEntry, Checkpoint, Image, SandboxInfo, Snapshot, Tree, load
from ._waiting import Work, block, offload

# This process's leases, by socket. The monitor deletes a lease's sandboxes when its connection
# closes, which the kernel sees to however the process ends.
_leases: dict[str, dict[str, Connection]] = {}


class AsyncMonitor:
    """A monitor, as a whole.

    It is the one at `socket`, or else at `COPPICE_SOCKET`. With neither it is this user's own,
    which is started when it is needed.
    """

    def __init__(self, socket: AnyPath | None = None) -> None:
        named = socket or os.environ.get("COPPICE_SOCKET")
        self.socket = os.path.abspath(named) if named else _local.home_socket()
        self._ours = not named

    def __repr__(self) -> str:
        return f"<monitor at {self.socket}>"

    async def images(self) -> list[Image]:
        """The images that sandboxes can be created from."""
        reply = await self._ask("GET", route("images"))
        return [load(Image, image) for image in reply["images"]]

    async def sandboxes(self) -> list[SandboxInfo]:
        """Every sandbox, oldest first."""
        reply = await self._ask("GET", route("sandboxes"))
        return [load(SandboxInfo, sandbox) for sandbox in reply["sandboxes"]]

    async def snapshots(self) -> list[Snapshot]:
        """Every snapshot, oldest first."""
        reply = await self._ask("GET", route("snapshots"))
        return [load(Snapshot, snapshot) for snapshot in reply["snapshots"]]

    async def tree(self) -> Tree:
        """Every snapshot and sandbox."""
        return Tree(snapshots=await self.snapshots(), sandboxes=await self.sandboxes())

    async def persist(self, snapshot: Checkpoint | str) -> Snapshot:
        """Writes a snapshot to the store, and returns once it would survive power loss."""
        target = route("snapshots", snapshot_id(snapshot) or "", "persist")
        return load(Snapshot, await self._ask("POST", target))

    async def delete_snapshot(self, snapshot: Checkpoint | str) -> None:
        """Deletes a snapshot, which harms neither its children nor the sandboxes on it."""
        await self._ask("DELETE", route("snapshots", snapshot_id(snapshot) or ""))

    async def audit(
        self, sandbox: str | None = None, *, limit: int | None = None
    ) -> list[AuditEntry]:
        """The latest denials, oldest first: all, or those of one sandbox, even a deleted one."""
        reply = await self._ask("GET", route("audit", sandbox=sandbox, limit=limit))
        return [load(AuditEntry, entry) for entry in reply["entries"]]

    async def _ask(self, method: str, target: str) -> Any:
        await self._start()
        return await self._request(method, target)

    async def _start(self) -> None:
        if self._ours and not self._held_lease():
            try:
                # Connecting proves nothing: a forwarder accepts with no monitor behind it.
                await self._request("GET", "/version")
            except MonitorUnavailable:
                self.socket = await offload(lambda: _local.start(self.socket))

    async def _request(self, method: str, target: str, body: Json | bytes = b"") -> Any:
        with Connection(self.socket) as connection:
            await connection.send(method, target, body)
            return await connection.read_reply()

    async def _upgrade(self, target: str, body: Json | bytes = b"") -> Connection:
        with ExitStack() as on_error:
            connection = on_error.enter_context(Connection(self.socket))
            await connection.send("POST", target, body, upgrade=True)
            await connection.read_head()
            on_error.pop_all()
        return connection

    async def _make(self, target: str, body: Json, undo: Callable[[Json], Work[None]]) -> Json:
        """A request that hanging up does not stop. If its caller leaves, a thread undoes it."""

        def await_and_undo() -> None:
            with connection, suppress(CoppiceError):
                block(undo(block(connection.read_reply())))

        with ExitStack() as stack:
            connection = stack.enter_context(Connection(self.socket))
            await connection.send("POST", target, body)
            try:
                await connection.await_reply()
            except MonitorUnavailable:
                raise
            except BaseException:
                threading.Thread(target=await_and_undo, name="coppice-undo", daemon=True).start()
                stack.pop_all()
                raise
            reply: Json = await connection.read_reply()
        return reply

    async def _lease(self) -> str:
        if held := self._held_lease():
            return held
        with ExitStack() as unless_kept:
            connection = unless_kept.enter_context(Connection(self.socket))
            await connection.send("POST", route("leases"))
            lease: str = (await connection.read_reply())["id"]
            if held := self._held_lease():
                return held
            # Two threads may both get here, and then both leases are kept.
            _leases.setdefault(self.socket, {})[lease] = connection
            unless_kept.pop_all()
        return lease

    def _held_lease(self) -> str | None:
        """A lease is lost with its monitor, and a forked child has none of its parent's."""
        leases = _leases.get(self.socket, {})
        for lease, connection in leases.copy().items():
            if connection.is_quiet():
                return lease
            leases.pop(lease, None)
        return None
