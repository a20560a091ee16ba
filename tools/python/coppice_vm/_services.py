"""Brings up a service of a Compose file, in a sandbox of its own."""

from __future__ import annotations

import asyncio
import time
from contextlib import AsyncExitStack

from . import _images
from ._compose import Healthcheck, Service
from ._encoding import Strings
from ._errors import WrongState
from ._sandbox import AsyncSandbox
from ._streams import AsyncProcess

# The name of the background process that runs a service's command.
PROCESS = "service"
_POLL_S = 0.5

_built: set[str] = set()


async def image_of(service: Service) -> str:
    """Builds it, if that has not been done since `forget_builds`."""
    if isinstance(service.image, str):
        return service.image
    name = _images.name_for("inspect", service.image)
    async with _images.lock(name):
        if name not in _built:
            await service.image.run(name)
            _built.add(name)
    return name


def forget_builds() -> None:
    """So that the next evaluation sees what has been edited."""
    _built.clear()


async def start(name: str, service: Service, labels: Strings) -> AsyncSandbox:
    """Returns once its command has started, and its health check has passed."""
    sandbox = await _images.create(
        await image_of(service),
        pull=service.pull,
        cpus=service.cpus,
        memory=service.memory_mib,
        env=service.env,
        cwd=service.cwd,
        network=service.network,
        labels=labels,
    )
    async with AsyncExitStack() as unless_ready:
        await unless_ready.enter_async_context(sandbox)
        process = None
        if argv := await _images.container_command(sandbox, service.entrypoint, service.command):
            process = await sandbox.spawn(
                argv,
                name=PROCESS,
                user=service.user,
                tty=service.tty,
                interactive=service.stdin_open or service.tty,
            )
        if service.healthcheck:
            await _await_health(name, sandbox, process, service.healthcheck, service.user)
        await _check_running(name, process)
        unless_ready.pop_all()
    return sandbox


async def _await_health(
    name: str,
    sandbox: AsyncSandbox,
    process: AsyncProcess | None,
    check: Healthcheck,
    user: str | None,
) -> None:
    """Gives it as long as Docker would, and asks more often."""
    deadline = time.monotonic() + check.start_period + check.retries * check.interval
    failures = 0
    while not (result := await sandbox.run(check.argv, user=user, timeout=check.timeout)).ok:
        await _check_running(name, process)
        failures += 1
        if failures >= check.retries and time.monotonic() > deadline:
            output = (result.stdout + result.stderr)[-2000:]
            raise WrongState(f"the health check of {name!r} failed: {result.reason}\n{output}")
        await asyncio.sleep(min(check.interval, _POLL_S))


async def _check_running(name: str, process: AsyncProcess | None) -> None:
    if process is None:
        return
    logs = await process.logs()
    if logs.process and logs.process.exit_code:
        output = (logs.stdout + logs.stderr)[-2000:]
        raise WrongState(f"the service {name!r} exited with {logs.process.exit_code}\n{output}")
