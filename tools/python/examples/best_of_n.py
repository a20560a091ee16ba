"""Tries three patches side by side, keeps the one that passes, and writes it to fix.patch."""

from pathlib import Path

from coppice_vm import Result, Sandbox

HERE = Path(__file__).parent


def attempt(fork: Sandbox, patch: Path) -> Result:
    return fork.run("git apply && pytest", stdin=patch.read_bytes())


with Sandbox.create(cwd="/work") as box:
    box.upload(HERE / "durations", ".", gitignore=True)
    start = box.checkpoint()
    print("passes before:", box.run("pytest").ok)

    best = box.best_of(sorted(HERE.glob("patches/*.patch")), attempt)
    print("the winner:", best.winner.name)
    Path("fix.patch").write_text(box.patch(start))
