"""What can go wrong. Each of the monitor's error codes has a class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._values import Result


class CoppiceError(Exception):
    """The base of all that follow."""


class BadRequest(CoppiceError):
    """The request is wrong, or the guest refused it, as for an unknown user or folder."""


class NotFound(CoppiceError):
    """There is no such sandbox, snapshot, image, process, tool or file."""


class Conflict(CoppiceError):
    """The name is taken, or another thread or task has a transaction open."""


class WrongState(CoppiceError):
    """The sandbox cannot do that now. If its guest has stopped, a rollback revives it."""


class InterruptedByRollback(CoppiceError):
    """The sandbox was rolled back under the call."""


class StateLost(CoppiceError):
    """A crash took the sandbox back to an earlier state. Its next request works."""


class Cancelled(CoppiceError):
    """The call was given up before it ended."""


class OverBudget(CoppiceError):
    """One of the monitor's budgets is used up, or a gateway's rate limit."""

    retry_after: float | None = None
    """For a rate limit, how many seconds to wait. The request was not carried out."""


class Unauthorized(CoppiceError):
    """The gateway does not know the API key."""


class Forbidden(CoppiceError):
    """The gateway does not allow that, as for a network beyond the tenant's allowance."""


class InternalError(CoppiceError):
    """The monitor's host lacks or refused something."""


class GuestFailed(CoppiceError):
    """The guest did not start, or sent what it should not have."""


class MonitorUnavailable(CoppiceError, ConnectionError):
    """The monitor cannot be reached or started, or went away during the request."""


class Unavailable(MonitorUnavailable):
    """The gateway answered, but it is draining or its monitor is not there."""


class FileNotFound(NotFound, FileNotFoundError):
    """The guest has no such file."""


class PermissionDenied(BadRequest, PermissionError):
    """The guest's user may not read or write that file."""


class IsAFolder(BadRequest, IsADirectoryError):
    """The guest has a folder where a file was expected."""


class TooLarge(CoppiceError):
    """What the guest sent is over the `limit` that was given."""


class CallFailed(CoppiceError):
    """A call with `check=True` did not succeed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        undone = " and was rolled back" if self.result.rolled_back else ""
        said = self.result.stderr.strip()[-2000:]
        return f"the call failed{undone}: {self.result.reason}\n{said}".strip()


class RolledBack(CoppiceError):
    """A transaction with `check=True` was undone. Its `__cause__` is the first thing that failed."""


class NoWinner(CoppiceError):
    """Every attempt of a `best_of` failed. `outcomes` has what each returned or raised."""

    outcomes: list[object]


class StillRunning(CoppiceError, TimeoutError):
    """The wait for a process timed out. `result` has the output so far."""

    result: Result


_BY_CODE = {
    "bad_request": BadRequest,
    "not_found": NotFound,
    "conflict": Conflict,
    "wrong_state": WrongState,
    "interrupted_by_rollback": InterruptedByRollback,
    "state_lost": StateLost,
    "cancelled": Cancelled,
    "over_budget": OverBudget,
    "internal": InternalError,
    "guest_failed": GuestFailed,
    "unauthorized": Unauthorized,
    "forbidden": Forbidden,
    "unavailable": Unavailable,
}
# Not 404, which from a proxy does not mean that a sandbox is gone.
_BY_STATUS = {401: Unauthorized, 403: Forbidden, 429: OverBudget, 503: Unavailable}
# The numbers are Linux's, whatever this host is.
_BY_ENDING = {
    "(os error 1)": PermissionDenied,
    "(os error 2)": FileNotFound,
    "(os error 13)": PermissionDenied,
    "(os error 21)": IsAFolder,
}


def from_status(status: int, message: str) -> CoppiceError:
    """The exception for a refusal that is not Coppice's, such as a proxy's page."""
    return _BY_STATUS.get(status, MonitorUnavailable)(message)


def from_fault(fault: dict[str, Any], *, of_file: bool = False) -> CoppiceError:
    """The exception for an error that the monitor sent."""
    message = fault["fault_message"]
    kind: type[CoppiceError] = _BY_CODE.get(fault.get("code", ""), CoppiceError)
    if of_file and kind in (BadRequest, NotFound):
        kind = next((kind for end, kind in _BY_ENDING.items() if message.endswith(end)), kind)
    return kind(message)
