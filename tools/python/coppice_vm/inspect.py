"""A sandbox provider for Inspect: `Task(..., sandbox="coppice")`."""

from __future__ import annotations

import errno
import os
import posixpath
import shlex
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeGuard, overload

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel

import coppice_vm
from coppice_vm import AsyncMonitor, AsyncSandbox, BadRequest, CoppiceError, _compose, _services

__all__ = ["CoppiceConfig", "CoppiceSandboxEnvironment"]

_LABEL = "inspect-task"
# A guest can keep a file's transfer waiting for ever.
_TRANSFER_LIMIT_S = 600
_FILE_ERRORS = {
    coppice_vm.FileNotFound: errno.ENOENT,
    coppice_vm.PermissionDenied: errno.EACCES,
    coppice_vm.IsAFolder: errno.EISDIR,
}

# The sandboxes of samples that have not been cleaned up.
_live: dict[AsyncSandbox, SandboxEnvironmentConfigType | None] = {}


class CoppiceConfig(BaseModel, frozen=True, extra="forbid"):
    """What each sample's sandbox is made from, as for `Sandbox.create`, and who works where in it."""

    image: str | None = None
    snapshot: str | None = None
    cpus: int | None = None
    memory: int | str | None = None
    disk: int | str | None = None
    env: dict[str, str] | None = None
    network: Literal["none", "open"] | list[str] | None = None
    user: str | None = None
    cwd: str | None = None

    def __hash__(self) -> int:
        # Inspect keeps configurations in sets, and a dict or a list has no hash.
        return hash((self.image, self.snapshot))


@sandboxenv(name="coppice")
class CoppiceSandboxEnvironment(SandboxEnvironment):
    """One sample's microVM. `sandbox` is there for checkpoints, rollbacks and forks."""

    def __init__(self, sandbox: AsyncSandbox, *, cwd: str, user: str | None = None) -> None:
        super().__init__()
        self.sandbox, self._cwd, self._user = sandbox, cwd, user

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return CoppiceConfig(**config)

    @classmethod
    def config_files(cls) -> list[str]:
        stems = ["compose", "docker-compose"]
        return [*(f"{stem}.{end}" for stem in stems for end in ["yaml", "yml"]), "Dockerfile"]

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        if not _is_for_docker(config):
            return
        # What depends on a sample is built when that sample starts.
        if isinstance(config, str) and _compose.METADATA_PREFIX in Path(config).read_text("utf-8"):
            return
        for service in _compose.read(config, {}).values():
            await _services.image_of(service)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        labels = {_LABEL: task_name[:200]}
        environments: dict[str, CoppiceSandboxEnvironment] = {}
        async with AsyncExitStack() as unless_ready:
            if _is_for_docker(config):
                for name, service in _compose.read(config, metadata).items():
                    sandbox = await _services.start(name, service, labels)
                    await unless_ready.enter_async_context(sandbox)
                    environments[name] = await cls._enter(sandbox, None, service.user)
            else:
                chosen = _own_config(config)
                options = chosen.model_dump(exclude={"user", "cwd"})
                sandbox = await AsyncSandbox.create(**options, labels=labels)
                await unless_ready.enter_async_context(sandbox)
                environments["default"] = await cls._enter(sandbox, chosen.cwd, chosen.user)
            unless_ready.pop_all()
        for environment in environments.values():
            _live[environment.sandbox] = config
        return {**environments}

    @classmethod
    async def _enter(
        cls, sandbox: AsyncSandbox, cwd: str | None, user: str | None
    ) -> CoppiceSandboxEnvironment:
        where = await sandbox.run("pwd", user=user, cwd=cwd, check=True)
        return cls(sandbox, cwd=where.stdout.removesuffix("\n"), user=user)

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            async with environment.as_type(cls).sandbox as sandbox:
                _live.pop(sandbox, None)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        _services.forget_builds()
        for sandbox in [sandbox for sandbox, its in _live.items() if its == config]:
            del _live[sandbox]
            if cleanup:
                await sandbox.delete()
            else:
                await sandbox.detach()
                print(
                    f"kept {sandbox.id}: `inspect sandbox cleanup coppice` ends it", file=sys.stderr
                )

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        monitor = AsyncMonitor()
        for info in await monitor.sandboxes():
            # One that is leased belongs to an evaluation that still runs.
            if _LABEL in info.labels and (info.id == id if id else not info.leased):
                await AsyncSandbox(monitor, info.id).delete()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        options: dict[str, Any] = {"stdin": input, "env": env, "timeout": timeout}
        options["user"] = user or self._user
        try:
            try:
                return await self._exec(cmd, cwd=self._resolve(cwd or "."), **options)
            except BadRequest as refusal:
                # The sample's folder may be a home that this user cannot enter.
                if cwd or not user or "cannot enter the cwd" not in str(refusal):
                    raise
                return await self._exec(cmd, **options)
        except BadRequest as refusal:
            return ExecResult(False, 126, "", f"{refusal}\n")
        except CoppiceError as error:
            raise SandboxUnavailableError(str(error)) from error

    async def _exec(self, cmd: list[str], **options: Any) -> ExecResult[str]:
        # As with Inspect's own providers, it is the end of a long output that is kept.
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        tails = {"stdout": bytearray(), "stderr": bytearray()}
        async with self.sandbox.stream(cmd, **options) as stream:
            async for output in stream:
                tails[output.source] += output.data
                del tails[output.source][:-limit]
            result = await stream.wait()
        stdout, stderr = (tail.decode(errors="replace") for tail in tails.values())
        if result.guest_failure:
            raise SandboxUnavailableError(result.guest_failure)
        if result.timed_out:
            message = f"the command timed out after {options['timeout']} s"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        unrun = result.exit_code == 126 and stderr.startswith("coppice-init: cannot run")
        if unrun and stderr.endswith("(os error 13)\n"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        if result.exceeded:
            stderr += f"\n[{result.reason}]\n"
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_expects(file):
            await self.sandbox.write_file(self._resolve(file), contents, user=user or self._user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        path, limit = self._resolve(file), SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _as_inspect_expects(file):
            contents = await self.sandbox.read_file(path, user=user or self._user, limit=limit)
        return contents.decode() if text else contents

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        who = ["--user", name] if (name := user or self._user) else []
        words = ["coppice", "exec", self.sandbox.id, "-i", "-t", *who, "--cwd", self._cwd]
        command = shlex.join([*words, "--", "bash", "-l"])
        return SandboxConnection(type="coppice", command=command, container=self.sandbox.id)

    def _resolve(self, path: str) -> str:
        return posixpath.join(self._cwd, path)


def _is_for_docker(config: SandboxEnvironmentConfigType | None) -> TypeGuard[ComposeConfig | str]:
    if isinstance(config, str) and config.endswith((".yaml", ".yml")):
        return True
    return isinstance(config, ComposeConfig) or is_dockerfile(config)


def _own_config(config: SandboxEnvironmentConfigType | None) -> CoppiceConfig:
    if isinstance(config, CoppiceConfig):
        return config
    if isinstance(config, BaseModel):
        raise TypeError(
            "coppice takes an image's name, a Compose file, a Dockerfile, a ComposeConfig or a "
            f"CoppiceConfig, not {config!r}"
        )
    # Inspect makes a path of an image's name if the task has a file of that name beside it.
    return CoppiceConfig(image=config and os.path.basename(config))


@contextmanager
def _as_inspect_expects(file: str) -> Iterator[None]:
    """Inspect tells the model of these errors, by their `errno` and `filename`. Others end a sample."""
    try:
        with anyio.fail_after(_TRANSFER_LIMIT_S):
            yield
    except coppice_vm.TooLarge:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        raise OutputLimitExceededError(limit, None) from None
    except CoppiceError as error:
        if number := _FILE_ERRORS.get(type(error)):
            raise OSError(number, os.strerror(number), file) from error
        if not isinstance(error, BadRequest):
            raise SandboxUnavailableError(str(error)) from error
        if str(error).endswith(("in /etc/passwd", "in /etc/group")):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise PermissionError(errno.EPERM, str(error), file) from error
