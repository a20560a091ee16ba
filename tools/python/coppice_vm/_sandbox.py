"""A sandbox: its life, and its moves on the tree."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from . import _encoding as encode
from ._calls import Calls
from ._encoding import AnyPath, Expiry, HasId, Json, Network, Strings, route
from ._errors import CoppiceError, MonitorUnavailable, NotFound
from ._files import LONGEST_READ
from ._monitor import AsyncMonitor
from ._ports import Forward
from ._search import Best, Outcome, Score, best_of
from ._transaction import Transaction
from ._values import (
    AuditEntry,
    Change,
    Checkpoint,
    Rollback,
    SandboxInfo,
    Snapshot,
    Tree,
    load,
)
from ._waiting import insist, opening

C = TypeVar("C")


class AsyncSandbox(Calls):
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
            # If no monitor comes, the next deletes it once this process has ended.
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
        cwd: AnyPath | None = None,
        network: Network | None = None,
        volumes: Strings | None = None,
        mounts: Mapping[str, str] | Mapping[Path, str] | None = None,
        secrets: str | Iterable[str] = (),
        name: str | None = None,
        labels: Strings | None = None,
        ttl: float | None = None,
        on_expiry: Expiry | None = None,
        detached: bool = False,
        ephemeral: bool = False,
        socket: AnyPath | None = None,
        url: str | None = None,
        api_key: str | None = None,
    ) -> AsyncSandbox:
        """Makes a sandbox from an image or a snapshot, and starts a monitor if none runs.

        Unless it is `detached`, it ends with its `with` block, or else with this process.
        One that is `ephemeral` is never written to disk, and so ends with its monitor too.
        `network` is "none", "open", or a list of the hosts and CIDRs that it may reach.
        `cwd` is where its calls and cells start: an absolute path, which is created.
        `volumes` has a path for each name, with ":ro" after it to only read. `mounts` has one for
        each folder of this host. `secrets` names those that it may use.
        """
        body = encode.tag_fields(name, labels, ttl) | {
            "image": image,
            "snapshot": encode.snapshot_id(snapshot),
            "vcpus": cpus,
            "memory_mib": encode.mebibytes(memory),
            "disk_mib": encode.mebibytes(disk),
            "env": dict(env) if env else None,
            "cwd": None if cwd is None else os.fspath(cwd),
            "network": encode.network_field(network),
            "volumes": encode.volume_fields(volumes or {}),
            "mounts": encode.mount_fields(mounts or {}),
            "secrets": encode.words(secrets),
            "ephemeral": ephemeral,
            "on_expiry": on_expiry,
        }
        monitor = AsyncMonitor(socket, url=url, api_key=api_key)
        await monitor._start()
        body["lease"] = None if detached else await monitor._lease()
        reply = await monitor._make(route("sandboxes"), body, partial(_discard, monitor))
        return AsyncSandbox(monitor, reply["id"], owned=not detached)

    @staticmethod
    @opening
    async def connect(
        id: str,
        *,
        socket: AnyPath | None = None,
        url: str | None = None,
        api_key: str | None = None,
    ) -> AsyncSandbox:
        """Finds a sandbox by its id or name. Leaving a `with` block does not delete this one."""
        monitor = AsyncMonitor(socket, url=url, api_key=api_key)
        return AsyncSandbox(monitor, (await monitor._ask("GET", route("sandboxes", id)))["id"])

    async def info(self) -> SandboxInfo:
        """Describes it as it is now."""
        return load(SandboxInfo, await self.monitor._request("GET", self._route()))

    async def set_ttl(self, ttl: float | None, *, on_expiry: Expiry | None = None) -> SandboxInfo:
        """Has it expire `ttl` seconds from now, or with None never."""
        limit = encode.milliseconds(ttl)
        life: Json = {"keep": True} if limit is None else {"ttl_ms": limit}
        return await self._update(life | {"on_expiry": on_expiry})

    async def set_labels(self, labels: Mapping[str, str | None]) -> SandboxInfo:
        """Sets these labels and leaves its others. A value of None deletes that label."""
        return await self._update({"labels": dict(labels)})

    async def detach(self) -> None:
        """Lets it outlive this process, and its `with` block."""
        await self.monitor._request("DELETE", self._route("lease"))
        self._owner = None

    async def delete(self) -> None:
        """Ends it, if it still exists. The checkpoints that this process took stay."""
        self._close_forwards()
        with suppress(NotFound):
            await self.monitor._clean_up("DELETE", self._route())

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
        on_expiry: Expiry | None = None,
        suspended: bool = False,
        detached: bool = False,
        ephemeral: bool = False,
    ) -> list[AsyncSandbox]:
        """Makes `count` copies that go on from here, or none. Each has a life of its own."""
        body = encode.tag_fields(name, labels, ttl) | {"count": count, "suspended": suspended}
        body["ephemeral"] = ephemeral
        body["on_expiry"] = on_expiry
        body["lease"] = None if detached else await self.monitor._lease()
        reply = await self.monitor._make(self._route("fork"), body, partial(_discard, self.monitor))
        return [AsyncSandbox(self.monitor, id, owned=not detached) for id in reply["sandboxes"]]

    async def adopt(self, fork: HasId | str) -> None:
        """Goes on as `fork` is now, with its own id, name and ports. The fork stays.

        Calls under way raise `InterruptedByRollback`. Where `rollback()` goes does not change.
        """
        await self._post("adopt", {"fork": encode.id_of(fork)})

    async def best_of(
        self, candidates: Iterable[C], attempt: Callable[[AsyncSandbox, C], Awaitable[Score]]
    ) -> Best[C]:
        """Tries each candidate in a fork of its own, all at once, and adopts the best.

        `attempt(fork, candidate)` returns a `Result`, a bool or a number. The highest wins, and of
        equals the first. If none can, this raises `NoWinner`. No fork is left, whatever fails.
        """
        all = list(candidates)

        async def outcome(fork: AsyncSandbox, candidate: C) -> Outcome:
            try:
                return await attempt(fork, candidate)
            except CoppiceError as error:
                return error

        async def attempt_all(forks: list[AsyncSandbox]) -> list[Outcome]:
            tasks = [asyncio.ensure_future(outcome(*pair)) for pair in zip(forks, all, strict=True)]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return await best_of(self, all, attempt_all)

    async def diff(
        self,
        since: HasId | str | None = None,
        *,
        path: AnyPath = "/",
        exclude: str | Sequence[str] = (),
        gitignore: bool = False,
    ) -> list[Change]:
        """Its files that differ from a snapshot's or a sandbox's; by default its last checkpoint's."""
        body = self._comparison(since, path, exclude, gitignore)
        reply = await self.monitor._request("POST", route("diff"), body)
        return [Change(it["change"], encode.exact(it, "path")) for it in reply["changes"]]

    async def patch(
        self,
        since: HasId | str | None = None,
        *,
        path: AnyPath = ".",
        exclude: str | Sequence[str] = (),
        gitignore: bool = True,
        limit: int | None = LONGEST_READ,
    ) -> str:
        """The same for one folder, as a patch for `git apply`. It has nothing of .git."""
        body = self._comparison(since, path, exclude, gitignore)
        pieces = self._receive("POST", route("patch"), body, "the patch", limit)
        return b"".join([piece async for piece in pieces]).decode(errors="replace")

    def transaction(self, *, check: bool = False) -> Transaction:
        """A block that is rolled back at its end, if it raises or any call in it fails.

        With `check`, a rollback for a failed call raises `RolledBack`.
        """
        return Transaction(self, check=check)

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

    def _comparison(
        self,
        since: HasId | str | None,
        path: AnyPath,
        exclude: str | Sequence[str],
        gitignore: bool,
    ) -> Json:
        older = None if since is None else encode.id_of(since)
        selection = {"exclude": encode.words(exclude), "gitignore": gitignore}
        return {"from": older, "to": self.id, "path": os.fspath(path)} | selection

    async def _update(self, body: Json) -> SandboxInfo:
        return load(SandboxInfo, await self.monitor._request("PATCH", self._route(), body))

    def _close_forwards(self) -> None:
        for forward in list(self._forwards):
            forward.close()


async def _discard(monitor: AsyncMonitor, reply: Json) -> None:
    """Deletes what a `create` or a `fork` made for a caller who has left."""
    for id in reply.get("sandboxes") or [reply["id"]]:
        await AsyncSandbox(monitor, id).delete()
