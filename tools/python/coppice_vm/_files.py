"""A sandbox's files. Only their contents cross the socket, so the monitor can be anywhere."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from . import _archive
from ._connection import Connection
from ._encoding import AnyPath, route, to_bytes
from ._errors import GuestFailed, MonitorUnavailable, TooLarge
from ._monitor import AsyncMonitor
from ._wire import PIECE

_LONGEST_READ = 256 << 20


class Files:
    """Each method acts as `user`, or else as the image's, and relative paths start as calls do."""

    monitor: AsyncMonitor
    id: str

    async def read_file(
        self, path: AnyPath, *, user: str | None = None, limit: int | None = _LONGEST_READ
    ) -> bytes:
        """A file's contents. Over `limit` bytes, 256 MiB by default, it raises `TooLarge`."""
        contents = bytearray()
        async for piece in self._get(path, limit, user=user):
            contents += piece
        return bytes(contents)

    async def read_text(
        self, path: AnyPath, *, user: str | None = None, limit: int | None = _LONGEST_READ
    ) -> str:
        """The same, decoded as UTF-8, with its line endings as they are."""
        return (await self.read_file(path, user=user, limit=limit)).decode()

    async def write_file(
        self, path: AnyPath, data: str | bytes, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Replaces a file once all of it has arrived, and creates the folders above it."""
        body = to_bytes(data)
        target = self._files(path, user=user, mode=None if mode is None else f"{mode:o}")
        with Connection(self.monitor.socket) as connection:
            await connection.send("PUT", target, body)
            await connection.read_head(of_file=True)

    async def upload(self, source: AnyPath, path: AnyPath, *, user: str | None = None) -> None:
        """Copies a file or folder of this host to `path`. A folder there is added to."""
        if os.path.isdir(source):
            return await self._put(path, _archive.pack(os.fspath(source)), user=user, format="tar")
        with open(source, "rb") as file:
            mode = f"{os.fstat(file.fileno()).st_mode & 0o777:o}"
            await self._put(path, iter(lambda: file.read(PIECE), b""), user=user, mode=mode)

    async def download(
        self,
        path: AnyPath,
        destination: AnyPath,
        *,
        user: str | None = None,
        limit: int | None = None,
    ) -> None:
        """Copies a file or folder to `destination` on this host, and writes nowhere else.

        The links that it holds may point anywhere. `limit` bounds its size as a tar archive.
        """
        async with aclosing(self._get(path, limit, user=user, format="tar")) as pieces:
            await _archive.unpack(pieces, os.fspath(destination))
            # Only the body's end says that the guest packed all of it.
            rest = 0
            async for piece in pieces:
                if (rest := rest + len(piece)) > PIECE:
                    raise GuestFailed("the guest's archive goes on after its end")

    def _files(self, path: AnyPath, **query: object) -> str:
        return route("sandboxes", self.id, "files", path=os.fspath(path), **query)

    async def _put(self, path: AnyPath, pieces: Iterable[bytes], **query: object) -> None:
        with Connection(self.monitor.socket) as connection:
            await connection.send_pieces(self._files(path, **query), pieces)
            await connection.read_head(of_file=True)

    async def _get(
        self, path: AnyPath, limit: int | None, **query: object
    ) -> AsyncGenerator[bytes, None]:
        with Connection(self.monitor.socket) as connection:
            await connection.send("GET", self._files(path, **query))
            await connection.read_head(of_file=True)
            total = 0
            async with aclosing(_whole(connection, path)) as pieces:
                async for piece in pieces:
                    total += len(piece)
                    if limit is not None and total > limit:
                        raise TooLarge(f"{os.fspath(path)!r} is over the limit of {limit} bytes")
                    yield piece


async def _whole(connection: Connection, path: AnyPath) -> AsyncGenerator[bytes, None]:
    """A reply that has begun can tell of a failure only by breaking off."""
    try:
        async with aclosing(connection.body()) as pieces:
            async for piece in pieces:
                yield piece
    except MonitorUnavailable:
        raise GuestFailed(f"the copy of {os.fspath(path)!r} was cut short") from None
