"""An environment for Harbor: `harbor run --env coppice_vm.harbor:CoppiceEnvironment`."""

# Harbor needs Python 3.12, so under an older one mypy cannot see it. tests/test_harbor.py checks
# this file's types against Harbor itself.
# mypy: allow-subclassing-any, disable-error-code="import-not-found"

from __future__ import annotations

import math
import os
from contextlib import aclosing
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy

from . import _images
from ._encoding import Network
from ._errors import BadRequest, GuestFailed, WrongState
from ._sandbox import AsyncSandbox

__all__ = ["CoppiceEnvironment"]

# By number, since an image need not have /etc/passwd.
_ROOT = "0"
# What Harbor has Docker run, after the image's ENTRYPOINT.
_IDLE = ["sh", "-c", "sleep infinity"]
# Of each of a command's streams, the end is kept.
_LONGEST_OUTPUT = 32 << 20
# The disk that an image has anyway.
_USUAL_DISK_MIB = 8192

# The images that this process has built. `--force-build` builds each once, not once an attempt.
_built: set[str] = set()


class CoppiceEnvironment(BaseEnvironment):
    """One attempt's microVM. `sandbox` is there for checkpoints, rollbacks and forks."""

    options_model = EnvironmentOptions
    _sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "coppice"

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
        )

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise WrongState("the environment has not been started, or has been stopped")
        return self._sandbox

    def _validate_definition(self) -> None:
        if (compose := self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise ValueError(f"coppice does not support a task with a Compose file: {compose}")
        if self._host_mounts:
            targets = ", ".join(mount["target"] for mount in self._host_mounts)
            raise ValueError(f"coppice does not support mounts: {targets}")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        shape = self._shape()
        self._sandbox = await _images.create(
            await self._image(force_build),
            cpus=shape["cpus"],
            memory=shape["memory_mib"],
            disk=shape["disk_mib"],
            env=self._startup_env(),
            cwd=self.task_env_config.workdir,
            network=_network(self.network_policy),
            labels={"harbor-task": self.environment_name, "harbor-session": self.session_id},
        )
        command = await _images.container_command(self.sandbox, None, _IDLE)
        if command != _IDLE:
            await self.sandbox.spawn(command, name="entrypoint")
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code != 0:
            raise GuestFailed(f"cannot create Harbor's folders: {made.stderr}")
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._sandbox is None:
            return
        if delete:
            await self.sandbox.delete()
        else:
            await self.sandbox.detach()
            await self.sandbox.suspend()
            self.logger.info("kept %s: `coppice rm` ends it", self.sandbox.id)
        self._sandbox = None

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        who = self._resolve_user(user)
        listener = self._output_callback()
        tails = {"stdout": bytearray(), "stderr": bytearray()}
        try:
            async with self.sandbox.stream(
                command,
                cwd=cwd,
                env=self._merge_env(env),
                user=None if who is None else str(who),
                timeout=timeout_sec or None,
            ) as stream:
                async for output in stream:
                    tails[output.source] += output.data
                    del tails[output.source][:-_LONGEST_OUTPUT]
                    if listener:
                        await listener(output.text, output.source)
                result = await stream.wait()
        except BadRequest as refusal:
            return ExecResult(stdout="", stderr=f"{refusal}\n", return_code=126)
        if result.guest_failure:
            raise GuestFailed(result.guest_failure)
        if result.timed_out:
            # As in Harbor's own environments.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        stdout, stderr = (tail.decode(errors="replace") for tail in tails.values())
        if result.exceeded:
            stderr += f"\n[{result.reason}]\n"
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.upload(source_path, target_path, user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.sandbox.upload(source_dir, target_dir, user=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        target = Path(target_path)
        # Its contents, where `download` would copy a link as a link.
        async with aclosing(self.sandbox._get(source_path, None, user=_ROOT)) as pieces:
            first = await anext(pieces, b"")
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                file.write(first)
                async for piece in pieces:
                    file.write(piece)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        try:
            await self.sandbox.download(f"{source_dir}/.", target_dir, user=_ROOT)
        finally:
            # Harbor reads and writes these files, and must not be led to others of the host.
            for link in _links_out_of(Path(target_dir)):
                self.logger.warning("left out %r, a link that leads out of its folder", str(link))
                link.unlink()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.set_network(_network(network_policy))

    def _shape(self) -> dict[str, Any]:
        cpus = self._effective_cpus
        storage = self._effective_storage_mb or 0
        return {
            "cpus": math.ceil(cpus) if cpus else None,
            "memory_mib": self._effective_memory_mb,
            "disk_mib": storage if storage > _USUAL_DISK_MIB else None,
        }

    async def _image(self, force_build: bool) -> str:
        prebuilt: str | None = self.task_env_config.docker_image
        if prebuilt and should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=prebuilt, force_build=force_build
        ):
            return prebuilt
        context = self.environment_dir.absolute()
        build = _images.Build(
            context=context,
            dockerfile=context / DOCKERFILE_NAME,
            no_cache=force_build,
            **self._shape(),
        )
        name = _images.name_for("harbor", self.environment_id, self._shape())
        async with _images.lock(name):
            if (force_build and name not in _built) or not await _images.exists(name):
                try:
                    await build.run(name)
                except BadRequest as failure:
                    raise SandboxBuildFailedError(str(failure)) from None
                _built.add(name)
        return name


def _network(policy: NetworkPolicy) -> Network:
    if policy.network_mode == NetworkMode.PUBLIC:
        return "open"
    return list(policy.allowed_hosts) or "none"


def _links_out_of(folder: Path) -> list[Path]:
    root = Path(os.path.realpath(folder))
    links = (path for path in root.rglob("*") if path.is_symlink())
    return [link for link in links if not Path(os.path.realpath(link)).is_relative_to(root)]
