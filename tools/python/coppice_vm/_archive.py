"""Folders as tar streams, made and unpacked piece by piece.

`tarfile` only encodes and decodes the headers. Its own reader cannot wait on an event loop, takes
a header of any size into memory, and goes by paths, which a link from the guest can redirect.
"""

import os
import secrets
import shutil
import stat
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from tarfile import BLOCKSIZE, TarInfo
from typing import BinaryIO

from ._errors import GuestFailed
from ._selection import Filter, Mirror
from ._wire import PIECE

_LONGEST_NAME = 64 << 10
_DEEPEST = 256
# The kernel's own files take no room, and claim no size or a page.
_DOUBTFUL_SIZE = 64 << 10
_LONGEST_UNSIZED = 128 << 20
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def pack(folder: str, filter: Filter) -> Iterator[bytes]:
    """What a folder holds. Links stay links, and sockets, pipes and devices are left out."""
    pending = [(folder, "")]
    while pending:
        path, prefix = pending.pop()
        with os.scandir(path) as listing:
            entries = list(listing)
        for entry in entries:
            steps = tuple(f"{prefix}{entry.name}".split("/"))
            if filter.leaves_out(steps, entry.is_dir(follow_symlinks=False)):
                continue
            status, header = entry.stat(follow_symlinks=False), TarInfo(prefix + entry.name)
            header.mode, header.mtime = stat.S_IMODE(status.st_mode), max(int(status.st_mtime), 0)
            if stat.S_ISDIR(status.st_mode):
                header.type = tarfile.DIRTYPE
                pending.append((entry.path, f"{header.name}/"))
            elif stat.S_ISLNK(status.st_mode):
                header.type, header.linkname = tarfile.SYMTYPE, os.readlink(entry)
            elif (
                stat.S_ISREG(status.st_mode)
                and not status.st_blocks
                and status.st_size <= _DOUBTFUL_SIZE
            ):
                contents = _read_unsized(entry.path)
                header.size = len(contents)
                yield header.tobuf(tarfile.GNU_FORMAT) + contents + bytes(-header.size % BLOCKSIZE)
                continue
            elif stat.S_ISREG(status.st_mode):
                header.size = status.st_size
            else:
                continue
            yield header.tobuf(tarfile.GNU_FORMAT)
            if header.size:
                yield from _exactly(entry.path, header.size)
                yield bytes(-header.size % BLOCKSIZE)
    yield bytes(2 * BLOCKSIZE)


def _read_unsized(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        contents = bytearray()
        while piece := os.read(file.fileno(), PIECE):
            contents += piece
            if len(contents) > _LONGEST_UNSIZED:
                raise OSError(f"{path!r} reports no size, and holds over 128 MiB")
    return bytes(contents)


def _exactly(path: str, left: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while left:
            piece = file.read(min(left, PIECE))
            if not piece:
                raise OSError(f"{path!r} shrank while it was read")
            left -= len(piece)
            yield piece


async def unpack(
    pieces: AsyncIterator[bytes], destination: str, filter: Filter, mirror: Mirror | None
) -> None:
    """Makes `destination` the one file or folder in an archive, whatever that calls itself.

    Each step down is taken by descriptor and none through a link, so nothing is written elsewhere.
    """
    above, name = os.path.split(os.path.abspath(destination))
    reader = _Reader(pieces)
    entry = await reader.entry()
    if entry is None:
        raise _hostile("is empty")
    os.makedirs(above, exist_ok=True)
    with ExitStack() as stack:
        root = os.open(above, _FOLDER)
        stack.callback(os.close, root)
        while entry:
            steps = tuple(_steps(entry.name))
            if filter.leaves_out_any_part(steps, entry.isdir()):
                await reader.skip(entry.size)
                entry = await reader.entry()
                continue
            way = [name or ".", *steps]
            last = way.pop()
            with _descend(root, way) as folder:
                if mirror:
                    mirror.admit(steps, entry.isdir())
                if entry.isdir():
                    with suppress(FileExistsError):
                        os.mkdir(last, entry.mode & 0o777 | 0o700, dir_fd=folder)
                elif entry.type == tarfile.REGTYPE and not way and (old := _existing(folder, last)):
                    with old:
                        await _overwrite(reader, entry, above, old)
                elif entry.type == tarfile.REGTYPE:
                    with _replacing(folder, last) as scratch:
                        await _write(reader, entry, folder, scratch)
                elif entry.issym() and way and entry.linkname:
                    with _replacing(folder, last) as scratch:
                        os.symlink(entry.linkname, scratch, dir_fd=folder)
                else:
                    raise _hostile(f"has {entry.name!r}, which is neither a file nor a folder")
            entry = await reader.entry()


def _steps(path: str) -> list[str]:
    """The names that lead to an entry from the archive's top."""
    top, *steps = path.rstrip("/").split("/")
    if top in ("", "..") or {"", ".", ".."} & set(steps) or len(steps) > _DEEPEST:
        raise _hostile(f"has {path[:200]!r}, which is too deep or leads outside it")
    return steps


@contextmanager
def _descend(folder: int, steps: list[str]) -> Iterator[int]:
    folder = os.dup(folder)
    try:
        for step in steps:
            folder, left = os.open(step, _FOLDER | os.O_NOFOLLOW, dir_fd=folder), folder
            os.close(left)
        yield folder
    finally:
        os.close(folder)


@contextmanager
def _replacing(folder: int, name: str) -> Iterator[str]:
    """What is made under the name that this gives takes the place of `name` once it is whole."""
    scratch = f".coppice-{secrets.token_hex(8)}"
    try:
        yield scratch
        os.rename(scratch, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch, dir_fd=folder)
        raise


def _existing(folder: int, name: str) -> BinaryIO | None:
    """The regular file of this name, if there is one that can be written."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            return open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=folder), "wb")
    return None


async def _overwrite(reader: "_Reader", entry: TarInfo, folder: str, file: BinaryIO) -> None:
    """Once all of it has arrived, writes in place, so that the file's other names follow."""
    with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as scratch:
        for start in range(0, entry.size, PIECE):
            scratch.write(await reader.padded(min(entry.size - start, PIECE)))
        scratch.seek(0)
        shutil.copyfileobj(scratch, file)
    file.truncate()
    with suppress(PermissionError, OverflowError):
        os.fchmod(file.fileno(), entry.mode & 0o777)
        os.utime(file.fileno(), (entry.mtime, entry.mtime))


async def _write(reader: "_Reader", entry: TarInfo, folder: int, name: str) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(name, flags, entry.mode & 0o777, dir_fd=folder), "wb") as file:
        for start in range(0, entry.size, PIECE):
            file.write(await reader.padded(min(entry.size - start, PIECE)))
        file.flush()
        with suppress(OverflowError):
            os.utime(file.fileno(), (entry.mtime, entry.mtime))


class _Reader:
    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces, self._held = pieces, bytearray()

    async def entry(self) -> TarInfo | None:
        """The next header, with any long names that came before it."""
        long: dict[bytes, str] = {}
        while any(block := await self.padded(BLOCKSIZE)):
            try:
                entry = TarInfo.frombuf(block, tarfile.ENCODING, "surrogateescape")
            except tarfile.HeaderError as error:
                raise _hostile(f"is damaged: {error}") from None
            if entry.type not in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
                entry.name = long.get(tarfile.GNUTYPE_LONGNAME, entry.name)
                entry.linkname = long.get(tarfile.GNUTYPE_LONGLINK, entry.linkname)
                return entry
            if not 0 < entry.size <= _LONGEST_NAME or entry.type in long:
                raise _hostile("has a name that is too long")
            long[entry.type] = os.fsdecode((await self.padded(entry.size)).split(b"\0")[0])
        return None

    async def skip(self, count: int) -> None:
        for start in range(0, count, PIECE):
            await self.padded(min(count - start, PIECE))

    async def padded(self, count: int) -> bytes:
        """So many bytes, and then on to the end of their last block."""
        whole = count + -count % BLOCKSIZE
        while len(self._held) < whole:
            piece = await anext(self._pieces, None)
            if piece is None:
                raise _hostile("ends early")
            self._held += piece
        taken = bytes(self._held[:count])
        del self._held[:whole]
        return taken


def _hostile(what: str) -> GuestFailed:
    return GuestFailed(f"the guest's archive {what}")
