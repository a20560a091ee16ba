"""A coding agent's loop: code in, tries side by side, servers, cells, and the winner out."""

import asyncio
import random
import subprocess
from contextlib import suppress

import pytest

from coppice_vm import (
    AsyncSandbox,
    BadRequest,
    CallFailed,
    Change,
    FileNotFound,
    NotFound,
    NoWinner,
    RolledBack,
    Sandbox,
)
from coppice_vm._selection import Filter


def touch(root, paths):
    for path in paths.split():
        with suppress(OSError):
            root.joinpath(path).parent.mkdir(parents=True, exist_ok=True)
            root.joinpath(path).write_text("")


def files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def test_the_filter_leaves_out_what_git_ignores(tmp_path):
    rng = random.Random(1)
    names = ["a", "b", "c.o", "[a]", "A1"]
    parts = [*names, "*", "**", "*.o", "?", "[^a]", r"\[a]", "[[:upper:]]*", "a "]

    def path(choices, most):
        return "/".join(rng.choices(choices, k=rng.randint(1, most)))

    def gitignore():
        ends = [(rng.choice(["", "", "!", "/"]), rng.choice(["", "", "/"])) for _ in range(3)]
        return "\ufeff" + "\r\n".join(start + path(parts, 2) + end for start, end in ends)

    for turn in range(200):
        root = tmp_path / str(turn)
        touch(root, " ".join(["a/.gitignore", *(path(names, 3) for _ in range(12))]))
        for file in (".gitignore", "a/.gitignore"):
            root.joinpath(file).write_text(gitignore())
        filter = Filter(str(root), [], gitignore=True)
        ours = {
            it for it in files(root) if not filter.leaves_out_any_part((*it.split("/"),), False)
        }
        git = "git init -q && git ls-files --others --exclude-per-directory=.gitignore"
        assert ours == set(subprocess.check_output(git, shell=True, cwd=root, text=True).split())


def test_copies_take_excludes_and_a_gitignore_and_mirror_on_request(tmp_path):
    touch(tmp_path, "a b.o secret was-file old/gone .git/b.o")
    tmp_path.joinpath(".gitignore").write_text("*.o\n")
    options = {"exclude": "secret", "gitignore": True}
    with Sandbox.create(cwd="/work") as box:
        box.run("mkdir -p new/repo && touch new/repo/{stale,kept.o}", check=True)
        box.upload(tmp_path, "new/repo", mirror=True, **options)
        names = [file.name for file in box.list_files("new/repo")]
        assert names == [".git", ".gitignore", "a", "kept.o", "old", "was-file"]
        box.checkpoint()
        box.remove("new/repo/old", recursive=True)
        with pytest.raises(FileNotFound):
            box.stat("new/repo/old")
        box.run("rm was-file; mkdir was-file; touch was-file/$'\\xff'", cwd="new/repo", check=True)
        odd = "was-file/\udcff"
        assert Change("added", f"/work/new/repo/{odd}") in box.diff(path=".")
        assert box.stat(f"new/repo/{odd}").kind == "file"
        box.download("new/repo", tmp_path, mirror=True, **options)
    assert files(tmp_path) == {".gitignore", "a", "b.o", "secret", ".git/b.o", odd}


def test_a_transaction_fails_only_on_what_the_user_calls_a_failure(box):
    with box.transaction(check=True) as transaction:
        assert box.run("touch kept; grep -q absent kept", ok_exit_codes=[1]).ok
        server = box.spawn(["sleep", "9999"], name="web")
        server.signal()
        assert box.process("web").wait(check=True).stopped
    assert not transaction.rolled_back
    with pytest.raises(RolledBack, match="exited with 2") as raised, box.transaction(check=True):
        box.spawn("echo why; rm kept", name="job").wait()
        box.run("exit 2", ok_exit_codes=[1])
    assert isinstance(raised.value.__cause__, CallFailed)
    assert box.stat("kept").size == 0
    logs = box.process("job").logs()
    assert (logs.process, logs.undone_stdout) == (None, "why\n")
    with pytest.raises(BadRequest, match="not found"):
        box.spawn("absent")


def test_a_cell_is_heard_while_it_runs_and_displays_what_a_notebook_would():
    code = """
import os, time
class Rich:
    def _repr_html_(self): return '<b>é</b>'
    def _repr_png_(self): return b'png'
print(os.getcwd())
while not os.path.exists('heard'): time.sleep(0.05)
display(1)
Rich()
"""
    shown = []
    with Sandbox.create(cwd="/work") as box:
        result = box.run_code(
            code,
            timeout=600,
            on_output=lambda output: box.write_file("heard", ""),
            on_display=shown.append,
        )
        assert (result.ok, result.stdout, result.figures) == (True, "/work\n", [b"png"])
        assert shown == result.displays
        assert [(it.main, it.html) for it in shown] == [(False, None), (True, "<b>é</b>")]
        assert box.run_code("Rich()").displays[0].png == b"png"
        failed = box.run_code("Rich = 0; print(1); 1 / 0", atomic=True, on_output=shown.append)
        assert failed.rolled_back and failed.stdout == "1\n"
        assert box.run_code("print(2); Rich", atomic=True, on_output=shown.append).ok


def ids(box):
    return [info.id for info in box.monitor.sandboxes()]


def test_best_of_adopts_the_highest_score_and_leaves_no_fork_whatever_fails(probe):
    def attempt(fork, score):
        fork.run(f"echo {score}", check=True)
        if isinstance(score, BaseException):
            raise score
        return score

    with Sandbox.create() as box:
        best = box.best_of([None, -2, 0, NotFound(), 0, float("nan")], attempt)
        assert (best.winner, best.index, ids(box)) == (0, 2, [box.id])
        with pytest.raises(NoWinner) as raised:
            box.best_of([False, NotFound()], attempt)
        assert isinstance(raised.value.__cause__, NotFound) and ids(box) == [box.id]
        with pytest.raises(KeyError):
            box.best_of([1, KeyError()], attempt)
        assert ids(box) == [box.id]


async def test_a_best_of_that_is_cancelled_leaves_no_fork(probe):
    begun = asyncio.Event()

    async def attempt(fork, candidate):
        begun.set()
        await asyncio.Event().wait()

    async with AsyncSandbox.create(labels={"team": "a=b"}) as box:
        search = asyncio.create_task(box.best_of("abc", attempt))
        await begun.wait()
        assert len(await box.monitor.sandboxes()) == 4
        for wanted, count in [({"team": "a=b"}, 1), ({"team": None}, 1), ({"team": "a"}, 0)]:
            assert len(await box.monitor.sandboxes(wanted)) == count
        search.cancel()
        with pytest.raises(asyncio.CancelledError):
            await search
        assert len(await box.monitor.sandboxes()) == 1


def test_an_image_that_has_not_been_pulled_says_how(probe):
    with pytest.raises(NotFound, match=r"coppice image pull python:3\.13-slim"):
        Sandbox.create("python:3.13-slim")
