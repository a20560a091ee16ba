"""This process's lease on a monitor, which it keeps through that monitor's restarts.

The monitor deletes a lease's sandboxes when its connection closes, which the kernel sees to however
the process ends. If it is the monitor that ends, the next waits for the lease to be renewed. So
does a monitor whose gateway has ended.
"""

from __future__ import annotations

import json
import os
import threading
import time
from contextlib import ExitStack, suppress

from ._address import Address, Gateway
from ._connection import Connection
from ._encoding import route
from ._errors import CoppiceError, Unauthorized
from ._waiting import block

_RENEW_EVERY = 1.0
_WAIT_AFTER_A_WRONG_KEY = 15.0
# A service manager may remove the socket's folder for the length of a restart.
_WAIT_FOR_THE_FOLDER = 3600.0

# A forked child has none of its parent's.
_leases: dict[Address, Lease] = {}
os.register_at_fork(after_in_child=_leases.clear)


class Lease:
    def __init__(self, address: Address, id: str, connection: Connection) -> None:
        self.address = address
        self.id = id
        self._connection = connection

    @staticmethod
    def find(address: Address) -> Lease | None:
        return _leases.get(address)

    @staticmethod
    async def take(address: Address) -> Lease:
        """This process's lease, which is new if it had none."""
        if lease := _leases.get(address):
            return lease
        new = Lease(address, *await _ask(address, None))
        lease = _leases.setdefault(address, new)
        if lease is new:
            threading.Thread(target=lease._keep, name="coppice-lease", daemon=True).start()
        else:
            new._connection.close()
        return lease

    def is_held(self) -> bool:
        return self._connection.is_quiet()

    async def renew(self) -> None:
        """A monitor that is still shutting down refuses, with `WrongState`."""
        _, connection = await _ask(self.address, self.id)
        old = self._connection
        self._connection = connection
        old.close()

    def _keep(self) -> None:
        """Renews it even while the program makes no call, for as long as a monitor could come."""
        missing = 0.0
        while missing < _WAIT_FOR_THE_FOLDER:
            with suppress(CoppiceError):
                block(self._connection.await_reply())
            time.sleep(_RENEW_EVERY)
            missing = 0.0 if self._could_come_back() else missing + _RENEW_EVERY
            if self.is_held():
                continue
            with suppress(CoppiceError):
                try:
                    block(self.renew())
                except Unauthorized:
                    time.sleep(_WAIT_AFTER_A_WRONG_KEY)
        _leases.pop(self.address, None)

    def _could_come_back(self) -> bool:
        return isinstance(self.address, Gateway) or os.path.isdir(os.path.dirname(self.address))


async def _ask(address: Address, id: str | None) -> tuple[str, Connection]:
    with ExitStack() as unless_kept:
        connection = unless_kept.enter_context(await Connection.open(address))
        # A proxy keeps only an upgraded connection to itself.
        upgrade = isinstance(address, Gateway)
        await connection.send("POST", route("leases"), {"id": id}, upgrade=upgrade)
        if upgrade:
            await connection.read_head()
            reply = json.loads((await connection.frame())[1])
        else:
            reply = await connection.read_reply()
        unless_kept.pop_all()
    return reply["id"], connection
