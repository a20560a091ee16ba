"""Best of N: each patch is tested in a fork of its own, all at once, and the best one is kept."""

import asyncio
import re
from pathlib import Path

from coppice_vm import AsyncSandbox

HERE = Path(__file__).parent
PATCHES = sorted(HERE.glob("patches/*.patch"))
SUITE = ["python3", "-m", "unittest", "--verbose"]


async def passing(box: AsyncSandbox) -> int:
    result = await box.run(SUITE, cwd="/work", timeout=120)
    return len(re.findall(r" \.\.\. ok$", result.stderr, re.MULTILINE))


async def score(fork: AsyncSandbox, patch: Path) -> int:
    applied = await fork.run(["git", "apply"], stdin=patch.read_bytes(), cwd="/work")
    return await passing(fork) if applied.ok else 0


async def main() -> None:
    async with AsyncSandbox.create() as box:
        await box.upload(HERE / "durations", "/work")
        print(f"before: {await passing(box)} tests pass")

        forks = await box.fork(len(PATCHES))
        scores = await asyncio.gather(*map(score, forks, PATCHES))
        for patch, count in zip(PATCHES, scores, strict=True):
            print(f"{patch.name}: {count} tests pass")

        # A rollback can go to any snapshot, even a fork's.
        best = forks[scores.index(max(scores))]
        await box.rollback(await best.checkpoint())
        await asyncio.gather(*(fork.delete() for fork in forks))
        print(f"after: {await passing(box)} tests pass")


asyncio.run(main())
