"""From arguments to the fields of a request, and from a call's reply to its result."""

import base64
import binascii
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar
from urllib.parse import quote, urlencode

from ._errors import GuestFailed
from ._values import Checkpoint, CodeError, CodeResult, Display, Limits, Result, load

R = TypeVar("R", bound=Result)
Json = dict[str, Any]
AnyPath = str | os.PathLike[str]
Command = str | Sequence[AnyPath]
Network = Literal["none", "open"] | Sequence[str]
Expiry = Literal["delete", "suspend"]
Strings = Mapping[str, str]


class HasId(Protocol):
    """A sandbox or a snapshot."""

    @property
    def id(self) -> str: ...


def id_of(thing: HasId | str) -> str:
    return thing if isinstance(thing, str) else thing.id


def route(*segments: str | int, **query: object) -> str:
    """A path under /v1, in which each segment stays one, whatever it holds."""
    if "" in segments:
        raise ValueError("an id or a name cannot be empty")
    path = "/".join(["/v1", *(quote(str(segment), safe="") for segment in segments)])
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='surrogateescape')}" if given else path


def mebibytes(size: int | str | None) -> int | None:
    """Reads sizes as the `coppice` command does."""
    if size is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([mgt])(?:i?b)?)?", str(size).strip().lower())
    amount = float(found[1]) * 1024 ** "mgt".index(found[2] or "m") if found else 0.0
    if amount < 1 or not amount.is_integer():
        raise ValueError(f"a size is a whole number of MiB, like 512 or '2G', not {size!r}")
    return int(amount)


def milliseconds(seconds: float | None) -> int | None:
    if seconds is None or seconds == math.inf:
        return None
    if not seconds >= 0:
        raise ValueError(f"a time is a number of seconds from 0 up, not {seconds!r}")
    return math.ceil(seconds * 1000)


def to_bytes(data: str | bytes) -> bytes:
    # Not bytes(data), which would take a number for a length.
    return data.encode() if isinstance(data, str) else data if type(data) is bytes else b"" + data


def to_base64(data: str | bytes | None) -> str | None:
    return None if data is None else base64.b64encode(to_bytes(data)).decode()


def snapshot_id(snapshot: Checkpoint | str | None) -> str | None:
    return snapshot.id if isinstance(snapshot, Checkpoint) else snapshot


def network_field(network: Network | None) -> str | list[str] | None:
    return network if network is None or isinstance(network, str) else list(network)


def flag(is_set: bool) -> str | None:
    """For a query, which leaves out what is false."""
    return "true" if is_set else None


def tag_fields(name: str | None, labels: Strings | None, ttl: float | None) -> Json:
    return {"name": name, "labels": dict(labels or {}), "ttl_ms": milliseconds(ttl)}


def ok_exit_codes(codes: Sequence[int]) -> Json:
    return {"ok_exit_codes": list(codes) or None}


def atomic(is_atomic: bool) -> dict[str, Any]:
    """No result has a count of pages, so none need wait for its rollback."""
    return {"atomic": True, "count_pages": False} if is_atomic else {}


def call_fields(
    command: Command,
    env: Strings | None,
    cwd: AnyPath | None,
    user: str | None,
    timeout: float | None,
    limits: Limits | None,
    tty: bool | tuple[int, int] = False,
) -> Json:
    """What `run`, `stream` and `spawn` have in common."""
    call: Json = {
        "env": dict(env or {}),
        "cwd": None if cwd is None else os.fspath(cwd),
        "user": user,
        "timeout_ms": milliseconds(timeout),
    }
    if isinstance(command, str):
        call["command"] = command
    else:
        call["argv"] = [os.fspath(word) for word in command]
    if limits:
        call["limits"] = {
            "memory_mib": mebibytes(limits.memory),
            "cpus": limits.cpus,
            "processes": limits.processes,
            "output_bytes": limits.output_bytes,
        }
    if tty:
        call["tty"] = {} if isinstance(tty, bool) else {"rows": tty[0], "cols": tty[1]}
    return call


def result_with(kind: type[R], reply: Json, stdout: bytes, stderr: bytes, **own: Any) -> R:
    text = {"stdout": stdout.decode(errors="replace"), "stderr": stderr.decode(errors="replace")}
    own["exit_ok"] = reply.get("ok", False)
    return load(kind, reply, stdout_bytes=stdout, stderr_bytes=stderr, **text, **own)


def result_of(kind: type[R], reply: Json) -> R:
    """For a reply whose output is in base64."""
    return result_with(kind, reply, *(base64.b64decode(reply[s]) for s in ("stdout", "stderr")))


def code_result(reply: Json) -> CodeResult:
    return result_with(
        CodeResult,
        reply,
        reply["stdout"].encode(),
        reply["stderr"].encode(),
        error=reply["error"] and load(CodeError, reply["error"]),
        figures=[_picture(figure) for figure in reply["figures"]],
        displays=[display(shown) for shown in reply.get("displays", [])],
    )


def display(reply: Json) -> Display:
    files = {form: _picture(reply[form]) for form in ("png", "jpeg", "pdf") if reply.get(form)}
    return load(Display, reply, **files)


def _picture(text: str) -> bytes:
    try:
        return base64.b64decode(text.encode(), validate=True)
    except binascii.Error:
        raise GuestFailed("the interpreter sent a figure that is not base64") from None


def exact(reply: Json, name: str) -> str:
    """A file's name. Bytes that are not UTF-8 are escaped as `os.listdir` does, and so can be sent back."""
    encoded = reply.get(f"{name}_base64")
    return base64.b64decode(encoded).decode(errors="surrogateescape") if encoded else reply[name]


def words(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def volume_fields(volumes: Strings) -> list[Json]:
    return [
        {"name": name, "path": path.removesuffix(":ro"), "read_only": path.endswith(":ro")}
        for name, path in volumes.items()
    ]


def mount_fields(mounts: Mapping[Any, str]) -> list[Json]:
    return [{"folder": os.path.realpath(folder), "path": path} for folder, path in mounts.items()]
