"""The examples, and the code in the manual."""

import os
import re
import shutil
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


def test_best_of_n_writes_a_patch_that_gives_the_winners_tree(tmp_path):
    example = PACKAGE / "examples/best_of_n.py"
    assert len(example.read_text().splitlines()) < 30
    printed = lines(example, cwd=tmp_path)
    assert printed == ["passes before: False", "the winner: check-and-sum.patch"]
    subprocess.run([PACKAGE / "tests/check-fix"], cwd=tmp_path, check=True)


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


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guides/transactions.md",
        "docs/guides/forks.md",
        "docs/python.md",
        "docs/volumes.md",
        "tools/python/README.md",
    ],
)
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


def blocks_of(page, language):
    text = CHECKOUT.joinpath(page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def printed_by(script, folder, **variables):
    environment = os.environ | {"PATH": f"{BUILT}:{os.environ['PATH']}"} | variables
    shell = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.check_output(shell, cwd=folder, env=environment, text=True).splitlines()


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("page", "line"), [("docs/guides/your-image.md", "hello"), ("docs/volumes.md", "42")]
)
def test_the_commands_in_the_manual_run(page, line, tmp_path):
    assert line in printed_by("".join(blocks_of(page, "sh")), tmp_path)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_guide_for_a_team_can_be_followed(tmp_path):
    page = "docs/guides/team.md"
    home = tmp_path / "home"
    # Not a link, since a lab sees only its own home.
    shutil.copytree(f"{os.environ['COPPICE_HOME']}/images", home / "images")
    home.joinpath("gateway.toml").write_text(blocks_of(page, "toml")[0])
    start, use, back_up = blocks_of(page, "sh")
    between = """trap "kill $!; wait; COPPICE_URL= coppice down" EXIT
        until (: </dev/tcp/127.0.0.1/7780) 2>/dev/null; do kill -0 $!; sleep 0.1; done
        """
    is_emulated = subprocess.run([CHECKOUT / "tools/lab", "needed"]).returncode == 0
    if os.geteuid() == 0 and not is_emulated:
        back_up = back_up.replace("$tenant/monday", "/monday")
    script = start + between + use + back_up
    assert "hello" in printed_by(script, tmp_path, COPPICE_HOME=str(home))
    assert tmp_path.joinpath("acme.key").stat().st_mode & 0o077 == 0
    assert any(home.rglob("monday/*"))


def test_the_streaming_client_in_the_api_reference_runs(tmp_path):
    text = CHECKOUT.joinpath("docs/api.md").read_text()
    code = textwrap.dedent(re.search(r"^    import json.*?\n(?=\S)", text, re.S | re.M)[0])
    with Sandbox.create(name="box") as box:
        tmp_path.joinpath("api.sock").symlink_to(box.monitor.socket)
        assert lines("-c", code, cwd=tmp_path) == ["HELLO"]
