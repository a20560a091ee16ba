"""Best of N: a fork for each candidate, and the sandbox goes on as the best."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from ._errors import CoppiceError, NoWinner
from ._values import Result
from ._waiting import insist

if TYPE_CHECKING:
    from ._sandbox import AsyncSandbox

C = TypeVar("C")
# Higher is better. None, False and a result that is not `ok` cannot win.
Score = Result | float | bool | None
Outcome = Score | CoppiceError


@dataclass(frozen=True)
class Best(Generic[C]):
    """The candidate that won, its place among them, and what each attempt returned or raised."""

    winner: C
    index: int
    outcomes: list[Outcome]


async def best_of(
    sandbox: AsyncSandbox,
    candidates: Sequence[C],
    attempt_all: Callable[[list[AsyncSandbox]], Awaitable[list[Outcome]]],
) -> Best[C]:
    if not candidates:
        raise ValueError("there are no candidates")
    forks = await sandbox.fork(len(candidates), ephemeral=True)
    try:
        outcomes = await attempt_all(forks)
        scores = {n: score for n, it in enumerate(outcomes) if (score := _score(it)) is not None}
        if not scores:
            error = NoWinner(f"all {len(outcomes)} attempts failed, and the sandbox is unchanged")
            error.outcomes = list(outcomes)
            raise error from next((it for it in outcomes if isinstance(it, CoppiceError)), None)
        index = max(scores, key=scores.__getitem__)
        await sandbox.adopt(forks[index])
        return Best(candidates[index], index, outcomes)
    finally:
        await insist(_delete_all(forks))


def _score(outcome: Outcome) -> float | None:
    if isinstance(outcome, Result):
        return 1.0 if outcome.ok else None
    if outcome is None or outcome is False or isinstance(outcome, CoppiceError):
        return None
    return None if math.isnan(outcome) else outcome


async def _delete_all(forks: list[AsyncSandbox]) -> None:
    errors = []
    for fork in forks:
        try:
            await fork.delete()
        except CoppiceError as error:
            errors.append(error)
    if errors:
        raise errors[0]
