"""What the monitor reports, as plain values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def load(kind: type[T], reply: Mapping[str, Any], **own: Any) -> T:
    """A value from a reply, which may have more fields than this release knows, or fewer."""
    members = fields(kind)  # type: ignore[arg-type]
    return kind(**{m.name: reply[m.name] for m in members if m.name in reply} | own)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Limits on all the processes of a call together. Passing any but `cpus` ends the call."""

    memory: int | str | None = None
    cpus: float | None = None
    processes: int | None = None
    output_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a call ended. The text has U+FFFD for what is not UTF-8; the bytes are exact."""

    exit_code: int
    stdout: str
    stderr: str
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    rolled_back: bool = False
    timed_out: bool = False
    stopped: bool = False
    """It ended on a signal that a client sent. That fails neither a `check` nor a transaction."""
    exit_ok: bool = field(default=False, repr=False)
    """Its exit code is 0, or one of the call's `ok_exit_codes`."""
    truncated: bool = False
    exceeded: Literal["memory", "processes", "disk", "output"] | None = None
    guest_failure: str | None = None
    stdout_offset: int | None = field(default=None, repr=False)
    stderr_offset: int | None = field(default=None, repr=False)

    @property
    def reason(self) -> str | None:
        """Why it failed, in words, or None if it succeeded."""
        if self.guest_failure:
            return self.guest_failure
        if self.timed_out:
            return "it timed out"
        if self.exceeded:
            return f"it ran into its limit on {self.exceeded}"
        if self.exit_ok or not self.exit_code:
            return None
        return "it was stopped" if self.stopped else f"it exited with {self.exit_code}"

    @property
    def ok(self) -> bool:
        """Whether it succeeded."""
        return self.reason is None


@dataclass(frozen=True, kw_only=True)
class CodeError:
    """What a cell raised."""

    name: str
    message: str
    traceback: str


@dataclass(frozen=True, kw_only=True)
class Display:
    """Something that a cell displayed, in each form that it has. The cell's value is `main`."""

    main: bool = False
    text: str | None = None
    html: str | None = field(default=None, repr=False)
    markdown: str | None = field(default=None, repr=False)
    latex: str | None = field(default=None, repr=False)
    svg: str | None = field(default=None, repr=False)
    json: str | None = field(default=None, repr=False)
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class CodeResult(Result):
    """How a cell ended. `value` shows its last expression, and `figures` are PNG files."""

    value: str | None
    error: CodeError | None
    figures: list[bytes] = field(repr=False)
    displays: list[Display] = field(default_factory=list)

    @property
    def reason(self) -> str | None:
        if self.error and not self.timed_out:
            return f"{self.error.name}: {self.error.message}"
        return super().reason


@dataclass(frozen=True, kw_only=True)
class ToolResult(Result):
    """How a tool ended. If that was early, `halted` names the cause and `message` explains it."""

    tier: Literal["wasm", "process"]
    halted: str | None
    message: str | None

    @property
    def reason(self) -> str | None:
        return self.message or self.halted or super().reason


@dataclass(frozen=True)
class Output:
    """A piece of a call's output. A character that was cut in two is whole in the later `text`."""

    source: Literal["stdout", "stderr"]
    data: bytes
    text: str


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A background process, a running call, or a call that left processes behind."""

    id: int
    name: str | None = None
    command: str
    running: bool
    exit_code: int | None
    attached: bool


@dataclass(frozen=True, kw_only=True)
class Logs:
    """What a process has written, and the end of what it wrote in times that rollbacks have undone.

    `process` is None if the sandbox has gone back to before its start.
    """

    process: ProcessInfo | None
    stdout: str
    stderr: str
    undone_stdout: str
    undone_stderr: str
    truncated: bool
    stdout_offset: int = field(repr=False)
    stderr_offset: int = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """A file, a folder, or a link and its `target`."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    uid: int
    gid: int
    modified_ms: int
    target: str | None


@dataclass(frozen=True)
class Change:
    """A path that differs between two states."""

    change: Literal["added", "deleted", "modified"]
    path: str


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A sandbox as it was when asked. `snapshot` is the one that it stands on."""

    id: str
    name: str | None
    state: Literal["running", "paused", "suspended", "stopped"]
    stop_reason: str | None
    pid: int | None = None
    node: str | None = None
    snapshot: str | None
    image: str | None
    vcpus: int
    memory_mib: int
    disk_mib: int | None = None
    cwd: str | None = None
    network: str | list[str] = "none"
    volumes: list[dict[str, Any]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    leased: bool = False
    labels: dict[str, str]
    expires_in_ms: int | None


@dataclass(frozen=True, kw_only=True)
class Volume:
    """A named disk that outlives sandboxes, with the ids of those that hold it."""

    name: str
    size_mib: int
    bytes: int
    writer: str | None
    readers: list[str]


@dataclass(frozen=True, kw_only=True)
class Secret:
    """A secret, without its value."""

    name: str
    hosts: list[str]
    placeholder: str


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A new snapshot, and how many 4 KiB pages of memory and blocks of disk it took."""

    id: str
    parent: str | None
    pages: int
    blocks: int


@dataclass(frozen=True, kw_only=True)
class Snapshot(Checkpoint):
    """A node of the tree. It is `durable` if it would survive power loss."""

    name: str | None
    sandbox: str | None = None
    durable: bool
    own_bytes: int
    shared_bytes: int
    image: str | None
    labels: dict[str, str]
    expires_in_ms: int | None


@dataclass(frozen=True, kw_only=True)
class Rollback:
    """Where a rollback went, and how many pages and blocks had to change."""

    snapshot: str | None
    name: str | None = None
    pages: int
    blocks: int


@dataclass(frozen=True, kw_only=True)
class Tree:
    """All of a monitor's snapshots and sandboxes, oldest first."""

    snapshots: list[Snapshot]
    sandboxes: list[SandboxInfo]

    def children(self, parent: Checkpoint | str | None) -> list[Snapshot]:
        """The snapshots just below this one, or below the one with this id. None gives the roots."""
        wanted = parent.id if isinstance(parent, Checkpoint) else parent
        return [snapshot for snapshot in self.snapshots if snapshot.parent == wanted]


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image that the monitor has. `error` says why it cannot be used, if it cannot."""

    name: str
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    source: str | None = None
    command: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    """Something that a tool or the network denied, or a request that carried a `secret`."""

    time_ms: int
    sandbox: str
    sandbox_name: str | None = None
    denied: str | None = None
    secret: str | None = None
    target: str
    tool: str | None = None
    reason: str | None = None
    skipped: int = 0
