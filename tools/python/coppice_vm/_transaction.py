"""A block of calls that is kept or undone as one."""

from __future__ import annotations

import os
from collections.abc import Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from ._encoding import route
from ._errors import CallFailed, Conflict, NotFound, RolledBack, StillRunning
from ._values import Result
from ._waiting import block, caller, insist

if TYPE_CHECKING:
    from ._calls import Calls

R = TypeVar("R", bound=Result)


class Transaction:
    """For `with` or `async with`. It is undone at its end if it raised or any call in it failed."""

    def __init__(self, sandbox: Calls, *, check: bool = False) -> None:
        self.failure: BaseException | None = None
        """The first thing that went wrong. For a call that failed, it is a `CallFailed`."""
        self.rolled_back = False
        self._sandbox = sandbox
        self._check = check

    def fail(self, why: BaseException) -> None:
        """Has it undone at its end."""
        if self.failure is None:
            self.failure = why

    def __enter__(self) -> Transaction:
        return block(self.__aenter__())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        block(self.__aexit__(kind, error, traceback))

    async def __aenter__(self) -> Transaction:
        self._owner, self._pid = caller(), os.getpid()
        self.failure, self.rolled_back = None, False
        open_ones = self._sandbox._transactions
        # Joining the list first leaves no moment at which two threads both find it empty.
        open_ones.append(self)
        try:
            if open_ones[0]._owner is not self._owner:
                raise Conflict(
                    "another thread or task has a transaction open on this sandbox, and one's "
                    "rollback would undo the other's work: give each a fork"
                )
            self._start: str = (await self._sandbox._post("checkpoint", {"aside": True}))["id"]
        except BaseException:
            open_ones.remove(self)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)
        try:
            if self._pid == os.getpid():
                await insist(self._conclude())
        finally:
            self._sandbox._transactions.remove(self)
        if self._check and self.rolled_back and error is None:
            raise RolledBack(f"the transaction was rolled back: {self.failure}") from self.failure

    async def _conclude(self) -> None:
        sandbox = self._sandbox
        if self.failure is not None:
            body = {"snapshot": self._start, "aside": True}
            await sandbox.monitor._clean_up("POST", sandbox._route("rollback"), body)
            self.rolled_back = True
        with suppress(NotFound):
            await sandbox.monitor._clean_up("DELETE", route("snapshots", self._start))


async def judge(call: Awaitable[R], transaction: Transaction | None, check: bool) -> R:
    """Awaits a call's end. The transaction that it belongs to hears if it fails."""
    try:
        result = await call
    except BaseException as error:
        if transaction and not isinstance(error, StillRunning):
            transaction.fail(error)
        raise
    if not (result.ok or result.stopped):
        if transaction:
            transaction.fail(CallFailed(result))
        if check:
            raise CallFailed(result)
    return result
