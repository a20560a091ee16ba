"""Images as Docker's users name them, for the adapters. The `coppice` command builds and pulls."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _local
from ._errors import BadRequest, NotFound
from ._monitor import AsyncMonitor
from ._sandbox import AsyncSandbox

# A container with no limit may use all of the host's memory, so an image's usual 512 MiB is too few.
ROOMY_MIB = 2048

# By image. A lock belongs to one event loop, so none is kept beyond its use.
_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class Build:
    """A build of a Dockerfile. As in Docker, its steps may reach public addresses."""

    context: Path
    dockerfile: Path
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    no_cache: bool = False
    cpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None

    async def run(self, name: str) -> None:
        """Makes the image `name`, or replaces it."""
        values = {
            "file": self.dockerfile,
            "target": self.target,
            "cpus": self.cpus,
            "memory": max(self.memory_mib or 0, ROOMY_MIB),
            "disk": self.disk_mib,
            "network": "open",
        }
        flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
        flags += [f"--build-arg={key}={value}" for key, value in self.arguments]
        if self.no_cache:
            flags.append("--no-cache")
        await _image_command("build", *flags, "--", name, os.fspath(self.context))


def name_for(prefix: str, *inputs: object) -> str:
    """A name for the image that these inputs make."""
    return f"{prefix}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"


def lock(image: str) -> asyncio.Lock:
    """Held while an image is made, so that sandboxes which start together make it once."""
    return _locks.setdefault(image, asyncio.Lock())


async def exists(name: str) -> bool:
    return any(image.name == name and not image.error for image in await AsyncMonitor().images())


async def create(image: str, *, pull: bool = True, **options: Any) -> AsyncSandbox:
    """A sandbox of the image that `FROM` would mean: ours of that name, or else a registry's."""
    own = image.removesuffix(":latest")
    if await exists(own):
        return await AsyncSandbox.create(own, **options)
    reference = image if ":" in image else f"{image}:latest"
    async with lock(reference):
        try:
            return await AsyncSandbox.create(reference, **options)
        except NotFound:
            if not pull:
                raise NotFound(f"there is no image {image!r}, and it may not be pulled") from None
        await _image_command("pull", f"--memory={ROOMY_MIB}", "--", reference)
    return await AsyncSandbox.create(reference, **options)


async def container_command(
    sandbox: AsyncSandbox, entrypoint: Sequence[str] | None, command: Sequence[str] | None
) -> list[str]:
    """What Docker would run in a container of the sandbox's image, given these overrides."""
    if entrypoint is not None:
        return [*entrypoint, *(command or ())]
    name = (await sandbox.info()).image
    images = {image.name: image for image in await sandbox.monitor.images()}
    if name not in images:
        raise NotFound(f"the image {name!r} has been removed")
    whole = images[name].command
    if command is None:
        return whole
    return [*_entrypoint(name, whole), *command]


def _entrypoint(name: str, whole: list[str]) -> list[str]:
    """The monitor tells only the whole command. The image's file says where its CMD starts."""
    if not whole:
        return []
    file = Path(_local.home_socket()).with_name("images") / f"{name}.json"
    with suppress(FileNotFoundError):
        image = json.loads(file.read_bytes())
        entrypoint: list[str] = image.get("entrypoint") or []
        if entrypoint + (image.get("cmd") or []) == whole:
            return entrypoint
    raise BadRequest(
        f"cannot tell the ENTRYPOINT of the image {name!r} from its CMD, since the monitor's "
        f"image is not {file}: run this on the monitor's host, with its COPPICE_HOME"
    )


async def _image_command(verb: str, *arguments: str) -> None:
    process = await asyncio.create_subprocess_exec(
        *(_local.program(), "image", verb, *arguments),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    assert process.stderr
    last_pieces = deque[bytes](maxlen=256)
    try:
        while piece := await process.stderr.read(4096):
            last_pieces.append(piece)
    except asyncio.CancelledError:
        # On this signal, it puts the images back as they were.
        with suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()
        raise
    if await process.wait() != 0:
        lines = b"".join(last_pieces).decode(errors="replace").splitlines()
        raise BadRequest("\n".join([f"`coppice image {verb}` failed:", *lines[-40:]]))
