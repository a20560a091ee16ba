"""The examples, and the code in the manual."""

import re
import subprocess
import sys
import textwrap

import pytest
from support import BUILT, CHECKOUT, PACKAGE, scripted_model

from coppice_vm import Monitor, Sandbox


def lines(*arguments, **options):
    command = [sys.executable, *arguments]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options)
    return run.stdout.splitlines()


def test_the_retry_loop_undoes_two_attempts_and_keeps_the_third():
    *attempts, names = lines(PACKAGE / "examples/retry.py")
    assert [line.split(":")[0] for line in attempts] == ["undone", "undone", "kept"]
    assert names == "['ash', 'hazel', 'oak']"


def test_best_of_n_keeps_the_patch_that_passes_every_test():
    assert lines(PACKAGE / "examples/best_of_n.py") == [
        "before: 2 tests pass",
        "anchor.patch: 3 tests pass",
        "check-and-sum.patch: 5 tests pass",
        "sum.patch: 3 tests pass",
        "after: 5 tests pass",
    ]


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_browsers_page_comes_back_as_it_was():
    archive = subprocess.check_output([PACKAGE / "tests/browser"], text=True).removesuffix("\n")
    flags = ["--name", "browser", "--memory", "2G"]
    subprocess.run([BUILT / "coppice", "image", "import", archive, *flags], check=True)
    assert lines(PACKAGE / "examples/browser.py") == [
        "checkpointed: ['pear']",
        "left the page: None",
        "rolled back: ['pear']",
    ]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "tools/python/README.md"])
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    text = CHECKOUT.joinpath(page).read_text()
    blocks = list(re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE))
    assert blocks
    before = {box.id for box in Monitor().sandboxes()}
    names = {"model": scripted_model(("execute", {"command": "true"}))}
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_above + block[1], CHECKOUT / page, "exec"), names)
    for box in Monitor().sandboxes():
        if box.id not in before:
            Sandbox.connect(box.id).delete()


def test_the_streaming_client_in_the_api_reference_runs(tmp_path):
    text = CHECKOUT.joinpath("docs/api.md").read_text()
    code = textwrap.dedent(re.search(r"^    import json.*?\n(?=\S)", text, re.S | re.M)[0])
    with Sandbox.create(name="box") as box:
        tmp_path.joinpath("api.sock").symlink_to(box.monitor.socket)
        assert lines("-c", code, cwd=tmp_path) == ["HELLO"]
