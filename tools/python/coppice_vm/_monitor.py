"""The monitor: reaching it, and what it knows of all its sandboxes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from . import _address, _local
from ._address import Gateway
from ._connection import Connection
from ._encoding import AnyPath, Json, mebibytes, route, snapshot_id, words
from ._errors import CoppiceError, MonitorUnavailable, OverBudget, WrongState
from ._lease import Lease
from ._values import (
    AuditEntry,
    Checkpoint,
    Image,
    SandboxInfo,
    Secret,
    Snapshot,
    Tree,
    Volume,
    load,
)
from ._waiting import Work, block, offload, sleep

# How many seconds a program that has a lease waits for a monitor that is being restarted.
_RESTART_LIMIT = 10.0
# How many seconds a clean-up waits for a gateway's rate limit.
_RATE_LIMIT_WAIT = 20.0


class AsyncMonitor:
    """A monitor, as a whole.

    It is the one at `socket`, or behind the gateway at `url`, or else the one that `COPPICE_SOCKET`
    or `COPPICE_URL` names. With none it is this user's own, which is started when it is needed.
    """

    def __init__(
        self, socket: AnyPath | None = None, *, url: str | None = None, api_key: str | None = None
    ) -> None:
        named = _address.named(socket, url, api_key)
        self._address = named or _local.home_socket()
        self._ours = not named

    def __repr__(self) -> str:
        return f"<monitor at {self._address}>"

    @property
    def socket(self) -> str | None:
        """The path of its socket, unless it is behind a gateway."""
        return None if isinstance(self._address, Gateway) else self._address

    @property
    def url(self) -> str | None:
        """The URL of its gateway, if it is behind one."""
        return str(self._address) if isinstance(self._address, Gateway) else None

    async def images(self) -> list[Image]:
        """The images that sandboxes can be created from."""
        reply = await self._ask("GET", route("images"))
        return [load(Image, image) for image in reply["images"]]

    async def sandboxes(self, labels: Mapping[str, str | None] | None = None) -> list[SandboxInfo]:
        """Every sandbox, or those with all these labels, oldest first. None stands for any value."""
        wanted = [key if it is None else f"{key}={it}" for key, it in (labels or {}).items()]
        reply = await self._ask("GET", route("sandboxes", label=wanted or None))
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

    async def volumes(self) -> list[Volume]:
        """Every volume, by name."""
        reply = await self._ask("GET", route("volumes"))
        return [load(Volume, volume) for volume in reply["volumes"]]

    async def create_volume(self, name: str, *, size: int | str | None = None) -> Volume:
        """Makes an empty volume, by default of 8 GiB. It takes room only for what it holds."""
        body = {"name": name, "size_mib": mebibytes(size)}
        return load(Volume, await self._ask("POST", route("volumes"), body))

    async def delete_volume(self, name: str) -> None:
        """Deletes a volume that no sandbox holds."""
        await self._ask("DELETE", route("volumes", name))

    async def secrets(self) -> list[Secret]:
        """Every secret, by name and without its value."""
        reply = await self._ask("GET", route("secrets"))
        return [load(Secret, secret) for secret in reply["secrets"]]

    async def set_secret(
        self, name: str, value: str, *, hosts: str | Iterable[str], ca: str | None = None
    ) -> Secret:
        """Creates or replaces a secret, which is sent only to `hosts`.

        `ca` has the certificates, in PEM, that theirs must lead to, if not the host's own.
        """
        body = {"value": value, "hosts": words(hosts), "ca": ca}
        return load(Secret, await self._ask("PUT", route("secrets", name), body))

    async def delete_secret(self, name: str) -> None:
        """Deletes a secret. Its sandboxes can use it no more."""
        await self._ask("DELETE", route("secrets", name))

    async def _ask(self, method: str, target: str, body: Json | bytes = b"") -> Any:
        await self._start()
        return await self._request(method, target, body)

    async def _start(self) -> None:
        if self._ours and not Lease.find(self._address):
            try:
                # Connecting proves nothing: a forwarder accepts with no monitor behind it.
                await self._request("GET", "/version")
            except MonitorUnavailable:
                self._address = await offload(lambda: _local.start(str(self._address)))

    async def _connection(self) -> Connection:
        """One for a request. If the monitor that had our lease has ended, it waits for the next."""
        deadline = time.monotonic() + _RESTART_LIMIT
        while (lease := Lease.find(self._address)) and not lease.is_held():
            try:
                await self._renew(lease)
            except WrongState:
                deadline = time.monotonic() + _RESTART_LIMIT
                await sleep(0.05)
            except MonitorUnavailable:
                if time.monotonic() > deadline:
                    raise
                await sleep(0.05)
        return await Connection.open(self._address)

    async def _renew(self, lease: Lease) -> None:
        try:
            await lease.renew()
        except MonitorUnavailable:
            if not self._ours:
                raise
            await offload(lambda: _local.start(str(self._address)))

    async def _request(self, method: str, target: str, body: Json | bytes = b"") -> Any:
        with await self._connection() as connection:
            await connection.send(method, target, body)
            return await connection.read_reply()

    async def _clean_up(self, method: str, target: str, body: Json | bytes = b"") -> None:
        """A request that its caller cannot repeat, and that therefore waits out a rate limit."""
        deadline = time.monotonic() + _RATE_LIMIT_WAIT
        while True:
            try:
                await self._request(method, target, body)
                return
            except OverBudget as error:
                if error.retry_after is None or time.monotonic() + error.retry_after > deadline:
                    raise
                await sleep(max(error.retry_after, 0.1))

    async def _upgrade(self, target: str, body: Json | bytes = b"") -> Connection:
        with ExitStack() as on_error:
            connection = on_error.enter_context(await self._connection())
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
            connection = stack.enter_context(await self._connection())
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
        return (await Lease.take(self._address)).id
