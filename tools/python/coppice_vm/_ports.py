"""A guest's port, on this host. Each connection to it is one request to the monitor."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

from . import _peer
from ._connection import Connection, Frame, ending
from ._errors import CoppiceError
from ._waiting import Work, ready
from ._wire import Wire

_LINGER_S = 5

log = logging.getLogger("coppice_vm")


class Forward:
    """Listens at `host` and `port` until it is closed. For `with` or `async with`.

    It has its own thread, so it serves whatever the program does meanwhile.
    """

    def __init__(
        self, address: tuple[str, int], dial: Callable[[], Work[Connection]], *, public: bool
    ) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._listener = Wire(lambda: socket.create_server(address, family=family))
        self._dial = dial
        self.host: str = self._listener.socket.getsockname()[0]
        self.port: int = self._listener.socket.getsockname()[1]
        self._public = public or not ip_address(self.host).is_loopback
        if not self._public and sys.platform != "linux":
            self._listener.close()
            raise ValueError("only Linux can keep this host's other users out: give public=True")
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="coppice-forward", daemon=True)
        self._thread.start()

    def __repr__(self) -> str:
        return f"<forward at {self.url}>"

    @property
    def url(self) -> str:
        """Its address, for a server that speaks HTTP."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    def close(self) -> None:
        """Stops listening, and resets the connections that are open."""
        with suppress(RuntimeError):  # The loop is closed already.
            self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Forward:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._serving)
        self._loop.close()

    async def _serve(self) -> None:
        relays: set[asyncio.Task[None]] = set()
        try:
            while True:
                await ready(self._listener.socket, read=True)
                try:
                    client = Wire(lambda: self._listener.socket.accept()[0])
                except OSError:
                    # Most likely out of descriptors. The client waits in the backlog.
                    await asyncio.sleep(0.05)
                    continue
                if not self._admits(client):
                    client.close(reset=True)
                    continue
                relay = asyncio.create_task(self._relay(client))
                relays.add(relay)
                relay.add_done_callback(relays.discard)
        finally:
            self._listener.close()
            for relay in relays:
                relay.cancel()
            await asyncio.gather(*relays, return_exceptions=True)

    def _admits(self, client: Wire) -> bool:
        user = None
        with suppress(OSError):
            user = os.geteuid() if self._public else _peer.user(client.socket)
        if user in (0, os.geteuid()):
            return True
        who = "a client that could not be identified" if user is None else f"the user {user}"
        log.warning("refused %s at %s; public=True lets anyone connect", who, self.url)
        return False

    async def _relay(self, client: Wire) -> None:
        """Anything but an orderly end is a reset, so that half a reply cannot pass for all of it."""
        orderly = False
        try:
            client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with await self._dial() as guest:
                inward = asyncio.create_task(_copy_in(client, guest))
                try:
                    await _copy_out(guest, client)
                    orderly = True
                    # Closing with input unread would reset the connection, and lose the reply.
                    await asyncio.wait([inward], timeout=_LINGER_S)
                finally:
                    inward.cancel()
                    await asyncio.wait([inward])
        except (CoppiceError, OSError) as error:
            log.info("reset a connection to %s: %s", self.url, error)
        finally:
            client.close(reset=not orderly)


async def _copy_in(client: Wire, guest: Connection) -> None:
    try:
        while True:
            data = await client.receive()
            guest.post_frame(Frame.STDIN, data)
            await guest.flush()
            if not data:
                return
    except OSError:
        guest.close()


async def _copy_out(guest: Connection, client: Wire) -> None:
    while True:
        kind, payload = await guest.frame()
        if kind == Frame.END:
            if ending(payload)["exit_code"]:
                raise ConnectionResetError("the guest's side broke off")
            return client.stop_sending()
        if kind == Frame.STDOUT:
            client.post(payload)
            if not await client.flush():
                raise ConnectionResetError("the client left")
