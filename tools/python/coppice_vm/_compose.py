"""Reads Inspect's Compose files and Dockerfiles as services, each of which a sandbox can be."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml
from dotenv import dotenv_values
from inspect_ai.util import (
    ComposeBuild,
    ComposeConfig,
    ComposeHealthcheck,
    ComposeService,
    is_dockerfile,
)
from pydantic import BaseModel, ValidationError

from ._images import Build
from ._interpolation import interpolate

METADATA_PREFIX = "SAMPLE_METADATA_"

_FOLLOWED = {
    *("image", "build", "command", "entrypoint", "working_dir", "environment", "env_file", "user"),
    *("healthcheck", "tty", "stdin_open", "cpus", "mem_limit", "deploy", "network_mode"),
    *("networks", "x_default"),
}
# These ask for nothing that a microVM lacks: it has an init, and its root has every capability.
_NEEDLESS = {"init", "privileged", "cap_add", "expose", "stop_grace_period", "mem_reservation"}
_ONLY_AS: dict[str, list[object]] = {
    "platform": ["linux/amd64", "linux/x86_64"],
    "pull_policy": ["missing", "if_not_present", "never", "build"],
    "read_only": [False],
    "restart": ["no"],
    "security_opt": [["seccomp=unconfined"], ["seccomp:unconfined"]],
}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True, kw_only=True)
class Healthcheck:
    """Times are in seconds."""

    argv: list[str]
    interval: float
    timeout: float
    start_period: float
    retries: int


@dataclass(frozen=True, kw_only=True)
class Service:
    """None stands for what the image has."""

    image: str | Build
    pull: bool = True
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    tty: bool = False
    stdin_open: bool = False
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    user: str | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    network: Literal["none", "open"] = "none"
    healthcheck: Healthcheck | None = None


def read(config: ComposeConfig | str, metadata: Mapping[str, object]) -> dict[str, Service]:
    """The services by name, the default one first. What cannot be honoured is a `ValueError`."""
    if isinstance(config, ComposeConfig):
        with _within("the ComposeConfig"):
            return _services(config, Path.cwd(), os.environ)
    file = Path(config).absolute()
    if is_dockerfile(config):
        # As in the Compose file that Inspect writes for a Dockerfile.
        build = Build(context=file.parent, dockerfile=file)
        return {"default": Service(image=build, command=["tail", "-f", "/dev/null"])}
    variables = _read_variables(file.with_name(".env")) | os.environ
    for key, value in metadata.items():
        variables[METADATA_PREFIX + key.replace(" ", "_").upper()] = str(value)
    with _within(str(file)):
        return _services(_parse(file, variables), file.parent, variables)


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
        raise ValueError(f"{place}: {'; '.join(faults)}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{place}: {error}") from None


def _parse(file: Path, variables: Mapping[str, str]) -> ComposeConfig:
    """Inspect's `parse_compose_yaml` fills in no variables, so this uses only its model."""
    document = interpolate(yaml.safe_load(file.read_bytes()), variables)
    if not isinstance(document, dict) or not isinstance(document.get("services"), dict):
        raise ValueError("it has no `services`")
    document.pop("version", None)
    document.pop("name", None)
    for service in document["services"].values():
        if isinstance(service, dict):
            _fit_to_model(service)
    return ComposeConfig.model_validate(document)


def _fit_to_model(service: dict[str, Any]) -> None:
    """Rewrites what Compose allows and Inspect's model does not."""
    for key in service.keys() & {"user", "mem_limit", "mem_reservation"}:
        service[key] = _text(service[key])
    if isinstance(environment := service.get("environment"), dict):
        service["environment"] = {name: _text(value) for name, value in environment.items()}
    if isinstance(build := service.get("build"), dict):
        for key in build.keys() & {"args", "target"}:
            build[f"x-{key}"] = build.pop(key)


def _services(
    config: ComposeConfig, folder: Path, variables: Mapping[str, str]
) -> dict[str, Service]:
    marked = [name for name, service in config.services.items() if service.x_default]
    default = marked[-1] if marked else "default"
    if default not in config.services:
        raise ValueError("no service is named `default`, or has `x-default: true`")
    services: dict[str, Service] = {}
    networks: dict[str, set[str]] = {}
    for name in sorted(config.services, key=lambda name: name != default):
        with _within(f"the service {name!r}"):
            networks[name] = _networks(config.services[name])
            is_open = any(_is_routed(network, config) for network in networks[name])
            services[name] = _service(config.services[name], folder, variables, is_open=is_open)
    for one, other in itertools.combinations(networks, 2):
        if shared := networks[one] & networks[other]:
            raise ValueError(
                f"the services {one!r} and {other!r} share the network {min(shared)!r}, but each "
                "is a microVM, and none can reach another. If they need not, give them "
                "`network_mode: none` or networks of their own"
            )
    return services


def _networks(service: ComposeService) -> set[str]:
    if service.network_mode == "none":
        return set()
    if service.network_mode == "bridge":
        return {"bridge"}
    if service.network_mode:
        raise ValueError(f"coppice does not support `network_mode: {service.network_mode}`")
    if isinstance(service.networks, dict):
        for name, settings in service.networks.items():
            _refuse(f"networks.{name}.{key}" for key in settings or ())
    return set(service.networks or ["default"])


def _is_routed(network: str, config: ComposeConfig) -> bool:
    declared = config.networks or {}
    if network not in {"default", "bridge", *declared}:
        raise ValueError(f"the network {network!r} is not declared")
    settings = declared.get(network) or {}
    _refuse(
        f"networks.{network}.{key}"
        for key, value in settings.items()
        if key != "internal" and (key, value) != ("driver", "bridge")
    )
    return _text(settings.get("internal", False)) == "false"


def _service(
    service: ComposeService, folder: Path, variables: Mapping[str, str], *, is_open: bool
) -> Service:
    given = _given(service) - _FOLLOWED - _NEEDLESS
    _refuse(key for key in given if getattr(service, key) not in _ONLY_AS.get(key, ()))
    cpus, memory_mib = _limits(service)
    image: str | Build
    if service.build is not None:
        build = service.build
        build = ComposeBuild(context=build) if isinstance(build, str) else build
        image = _build(build, folder, variables, cpus=cpus, memory_mib=memory_mib)
    elif service.image:
        image = service.image
    else:
        raise ValueError("it has neither `image` nor `build`")
    return Service(
        image=image,
        pull=service.pull_policy != "never" and not service.extensions.get("x-local"),
        entrypoint=_words(service.entrypoint),
        command=_words(service.command),
        tty=bool(service.tty),
        stdin_open=bool(service.stdin_open),
        env=_environment(service, folder, variables),
        cwd=service.working_dir,
        user=service.user,
        cpus=cpus,
        memory_mib=memory_mib,
        network="open" if is_open else "none",
        healthcheck=_healthcheck(service.healthcheck) if service.healthcheck else None,
    )


def _build(
    build: ComposeBuild,
    folder: Path,
    variables: Mapping[str, str],
    *,
    cpus: int | None,
    memory_mib: int | None,
) -> Build:
    _refuse(["build.pull"] if build.pull else [])
    context = folder / (build.context or ".")
    if not context.is_dir():
        raise ValueError(f"its build's context {build.context!r} is not a folder")
    return Build(
        context=context,
        dockerfile=context / (build.dockerfile or "Dockerfile"),
        arguments=tuple(_pairs(build.extensions.get("x-args"), variables).items()),
        target=build.extensions.get("x-target"),
        no_cache=bool(build.no_cache),
        cpus=cpus,
        memory_mib=memory_mib,
    )


def _limits(service: ComposeService) -> tuple[int | None, int | None]:
    """Whole CPUs, and MiB."""
    cpus: float | str | None = service.cpus
    memory = service.mem_limit
    if resources := service.deploy and service.deploy.resources:
        if resources.reservations and resources.reservations.devices:
            _refuse(["deploy.resources.reservations.devices"])
        if resources.limits:
            cpus = cpus or resources.limits.cpus
            memory = memory or resources.limits.memory
    # To Docker, a limit of 0 is none.
    return math.ceil(float(cpus or 0)) or None, _mebibytes(memory or "0") or None


def _environment(
    service: ComposeService, folder: Path, variables: Mapping[str, str]
) -> dict[str, str]:
    names = [service.env_file] if isinstance(service.env_file, str) else service.env_file
    env: dict[str, str] = {}
    for name in names or ():
        if not (folder / name).is_file():
            raise ValueError(f"its `env_file` {name!r} is not a file")
        env |= _read_variables(folder / name)
    return env | _pairs(service.environment, variables)


def _healthcheck(check: ComposeHealthcheck) -> Healthcheck | None:
    match check.test:
        case ["NONE"]:
            return None
        case str(script) | ["CMD-SHELL", script]:
            argv = ["/bin/sh", "-c", script]
        case ["CMD", program, *arguments]:
            argv = [program, *arguments]
        case _:
            raise ValueError("`healthcheck.test` is a string, or starts with CMD or CMD-SHELL")
    return Healthcheck(
        argv=argv,
        interval=_seconds(check.interval or "30s"),
        timeout=_seconds(check.timeout or "30s"),
        start_period=_seconds(check.start_period or "0s"),
        retries=check.retries or 3,
    )


def _given(model: BaseModel) -> set[str]:
    return {key for key in type(model).model_fields if getattr(model, key) not in (None, [], {})}


def _refuse(keys: Iterable[str]) -> None:
    if names := ", ".join(f"`{key}`" for key in sorted(keys)):
        raise ValueError(f"coppice does not support its {names}")


def _read_variables(file: Path) -> dict[str, str]:
    return {name: value for name, value in dotenv_values(file).items() if value is not None}


def _pairs(
    given: Mapping[str, object] | list[str] | None, variables: Mapping[str, str]
) -> dict[str, str]:
    """A name that has no value takes the variable's, if there is one."""
    if isinstance(given, list):
        parts = (entry.partition("=") for entry in given)
        given = {name: value if equals else None for name, equals, value in parts}
    pairs = {}
    for name, value in (given or {}).items():
        text = variables.get(name) if value is None else _text(value)
        if text is not None:
            pairs[name] = text
    return pairs


def _text(scalar: object) -> str | None:
    if isinstance(scalar, bool):
        return "true" if scalar else "false"
    return None if scalar is None else str(scalar)


def _words(command: list[str] | str | None) -> list[str] | None:
    return shlex.split(command) if isinstance(command, str) else command


def _mebibytes(size: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", size.lower())
    if not found:
        raise ValueError(f"a size is like 512m or 2gb, not {size!r}")
    unit: int = 1024 ** " kmgt".index(found[2] or " ")
    return math.ceil(float(found[1]) * unit / 2**20)


def _seconds(duration: str) -> float:
    part = r"(\d+(?:\.\d+)?)(us|ms|s|m|h)"
    if not re.fullmatch(f"(?:{part})+", duration):
        raise ValueError(f"a duration is like 10s or 1m30s, not {duration!r}")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, duration))
