"""The package by itself, far from any checkout."""

import shutil
import subprocess
import sys

import pytest
from support import PACKAGE, output


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """How to run a Python that has this package, from a git URL, and no other package or program."""
    folder = tmp_path_factory.mktemp("install")
    repository, site = folder / "repository", folder / "site"
    shutil.copytree(PACKAGE, repository / "tools/python")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        subprocess.run([*git, *words], check=True)
    url = f"git+{repository.as_uri()}#subdirectory=tools/python"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, url], check=True)
    shutil.rmtree(repository)
    assert site.joinpath("coppice_vm/py.typed").exists()
    env = {"PYTHONPATH": str(site), "PATH": str(folder), "HOME": str(folder)}
    return {"flags": ["-S", "-Xdev", "-Werror"], "cwd": folder, "env": env}


def test_a_socket_is_all_that_it_needs(alone, probe, capfd):
    options = alone | {"env": alone["env"] | {"COPPICE_SOCKET": str(probe.socket)}}
    code = "print(Sandbox.create().fork()[0].run('echo far').stdout, end='')"
    assert output(code, **options) == "far\n"
    assert "Warning" not in capfd.readouterr().err


def test_with_no_monitor_and_no_command_it_says_what_to_do(alone):
    code = """
        try:
            Sandbox.create()
        except ConnectionError as error:
            print(error)
    """
    assert "no `coppice` on PATH" in output(code, **alone)
