"""Linux microVM sandboxes that can be checkpointed, rolled back and forked.

`Sandbox.create()` is the way in, or `AsyncSandbox.create()` under asyncio.
"""

from ._blocking import Monitor, Process, Sandbox, Stream
from ._errors import (
    BadRequest,
    CallFailed,
    Cancelled,
    Conflict,
    CoppiceError,
    FileNotFound,
    GuestFailed,
    InternalError,
    InterruptedByRollback,
    IsAFolder,
    MonitorUnavailable,
    NotFound,
    OverBudget,
    PermissionDenied,
    StateLost,
    StillRunning,
    TooLarge,
    WrongState,
)
from ._monitor import AsyncMonitor
from ._ports import Forward
from ._sandbox import AsyncSandbox
from ._streams import AsyncProcess, AsyncStream
from ._transaction import Transaction
from ._values import (
    AuditEntry,
    Checkpoint,
    CodeError,
    CodeResult,
    Image,
    Limits,
    Output,
    ProcessInfo,
    Result,
    Rollback,
    SandboxInfo,
    Snapshot,
    ToolResult,
    Tree,
)

__all__ = [
    "AsyncMonitor",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncStream",
    "AuditEntry",
    "BadRequest",
    "CallFailed",
    "Cancelled",
    "Checkpoint",
    "CodeError",
    "CodeResult",
    "Conflict",
    "CoppiceError",
    "FileNotFound",
    "Forward",
    "GuestFailed",
    "Image",
    "InternalError",
    "InterruptedByRollback",
    "IsAFolder",
    "Limits",
    "Monitor",
    "MonitorUnavailable",
    "NotFound",
    "Output",
    "OverBudget",
    "PermissionDenied",
    "Process",
    "ProcessInfo",
    "Result",
    "Rollback",
    "Sandbox",
    "SandboxInfo",
    "Snapshot",
    "StateLost",
    "StillRunning",
    "Stream",
    "TooLarge",
    "ToolResult",
    "Transaction",
    "Tree",
    "WrongState",
]
