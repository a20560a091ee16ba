"""A sandbox's files. Only their contents cross the socket, so the monitor can be anywhere."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from . import _archive
from ._connection import Connection
from ._encoding import AnyPath, Json, exact, flag, route, to_bytes, words
from ._errors import GuestFailed, MonitorUnavailable, TooLarge
from ._monitor import AsyncMonitor
from ._selection import Filter, Mirror
from ._values import FileInfo, load
from ._wire import PIECE

LONGEST_READ = 256 << 20


class Files:
    """Each method acts as `user`, or else as the image's, and relative paths start as calls do."""

    monitor: AsyncMonitor
    id: str

    async def read_file(
        self, path: AnyPath, *, user: str | None = None, limit: int | None = LONGEST_READ
    ) -> bytes:
        """A file's contents. Over `limit` bytes, 256 MiB by default, it raises `TooLarge`."""
        contents = bytearray()
        async for piece in self._get(path, limit, user=user):
            contents += piece
        return bytes(contents)

    async def read_text(
        self, path: AnyPath, *, user: str | None = None, limit: int | None = LONGEST_READ
    ) -> str:
        """The same, decoded as UTF-8, with its line endings as they are."""
        return (await self.read_file(path, user=user, limit=limit)).decode()

    async def write_file(
        self, path: AnyPath, data: str | bytes, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Replaces a file once all of it has arrived, and creates the folders above it."""
        body = to_bytes(data)
        target = self._files(path, user=user, mode=None if mode is None else f"{mode:o}")
        with await self.monitor._connection() as connection:
            await connection.send("PUT", target, body)
            await connection.read_head(of_file=True)

    async def list_files(self, path: AnyPath = ".", *, user: str | None = None) -> list[FileInfo]:
        """What a folder holds, by name."""
        reply = await self._ask("GET", self._files(path, "list", user=user))
        return [_file_info(file) for file in reply["files"]]

    async def stat(self, path: AnyPath, *, user: str | None = None) -> FileInfo:
        """Describes a file, a folder, or a link itself."""
        return _file_info(await self._ask("GET", self._files(path, "stat", user=user)))

    async def remove(
        self, path: AnyPath, *, recursive: bool = False, user: str | None = None
    ) -> None:
        """Removes a file, a link or an empty folder; or with `recursive`, any folder."""
        await self._ask("DELETE", self._files(path, user=user, recursive=flag(recursive)))

    async def upload(
        self,
        source: AnyPath,
        path: AnyPath,
        *,
        user: str | None = None,
        exclude: str | Sequence[str] = (),
        gitignore: bool = False,
        mirror: bool = False,
    ) -> None:
        """Copies a file or folder of this host to `path`. A folder there is added to.

        `exclude` takes lines as of a .gitignore, and `gitignore` obeys the folder's own. `mirror`
        deletes there what the source lacks, but for what is left out and every .git.
        """
        if os.path.isdir(source):
            folder = os.fspath(source)
            archive = _archive.pack(folder, Filter(folder, words(exclude), gitignore))
            spared = _selection(exclude, gitignore) | {"mirror": "true"} if mirror else {}
            return await self._put(path, archive, user=user, format="tar", **spared)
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
        exclude: str | Sequence[str] = (),
        gitignore: bool = False,
        mirror: bool = False,
    ) -> None:
        """Copies a file or folder to `destination` on this host, and writes nowhere else.

        The links that it holds may point anywhere. `limit` bounds its size as a tar archive.
        The rest is as for `upload`.
        """
        root = os.path.abspath(destination)
        # The guest is asked to leave out what is excluded, and is not trusted to.
        filter = Filter(root, words(exclude), gitignore=False)
        deletions = Mirror(root, words(exclude), gitignore) if mirror else None
        archive = self._get(path, limit, user=user, format="tar", **_selection(exclude, gitignore))
        async with aclosing(archive) as pieces:
            await _archive.unpack(pieces, root, filter, deletions)
            # Only the body's end says that the guest packed all of it.
            rest = 0
            async for piece in pieces:
                if (rest := rest + len(piece)) > PIECE:
                    raise GuestFailed("the guest's archive goes on after its end")
        if deletions:
            deletions.delete_the_rest()

    async def _ask(self, method: str, target: str) -> Any:
        with await self.monitor._connection() as connection:
            await connection.send(method, target)
            return await connection.read_reply(of_file=True)

    def _files(self, path: AnyPath, *rest: str, **query: object) -> str:
        return route("sandboxes", self.id, "files", *rest, path=os.fspath(path), **query)

    async def _put(self, path: AnyPath, pieces: Iterable[bytes], **query: object) -> None:
        with await self.monitor._connection() as connection:
            await connection.send_pieces(self._files(path, **query), pieces)
            await connection.read_head(of_file=True)

    def _get(
        self, path: AnyPath, limit: int | None, **query: object
    ) -> AsyncGenerator[bytes, None]:
        return self._receive("GET", self._files(path, **query), b"", repr(os.fspath(path)), limit)

    async def _receive(
        self, method: str, target: str, body: Json | bytes, what: str, limit: int | None
    ) -> AsyncGenerator[bytes, None]:
        with await self.monitor._connection() as connection:
            await connection.send(method, target, body)
            await connection.read_head(of_file=True)
            total = 0
            async with aclosing(_whole(connection, what)) as pieces:
                async for piece in pieces:
                    total += len(piece)
                    if limit is not None and total > limit:
                        raise TooLarge(f"{what} is over the limit of {limit} bytes")
                    yield piece


def _selection(exclude: str | Sequence[str], gitignore: bool) -> Json:
    return {"exclude": words(exclude), "gitignore": flag(gitignore)}


def _file_info(reply: Json) -> FileInfo:
    return load(FileInfo, reply, name=exact(reply, "name"))


async def _whole(connection: Connection, what: str) -> AsyncGenerator[bytes, None]:
    """A reply that has begun can tell of a failure only by breaking off."""
    try:
        async with aclosing(connection.body()) as pieces:
            async for piece in pieces:
                yield piece
    except MonitorUnavailable:
        raise GuestFailed(f"the copy of {what} was cut short") from None
