"""Harbor's own runner, on a task of ours. Harbor has a Python of its own, so it runs as a program."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import BUILT, PACKAGE

from coppice_vm import Monitor

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

TASK = PACKAGE / "tests/harbor-task"


@pytest.fixture(scope="module")
def programs():
    venv = subprocess.check_output([PACKAGE / "tests/harbor-venv"], text=True)
    return Path(venv.removesuffix("\n")) / "bin"


@pytest.fixture(scope="module")
def base():
    """The image that the task's Dockerfile starts from."""
    subprocess.run([BUILT / "coppice", "image", "build", "base"], check=True)


@pytest.fixture
def run(programs, tmp_path):
    """Runs one of the environment's programs, with no telemetry, and with no network to send any."""
    Monitor().images()
    env = os.environ | {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env["HOME"] = str(tmp_path)

    def run(program, *arguments):
        command = ["unshare", "--map-root-user", "--net", programs / program, *arguments]
        subprocess.run(command, env=env, cwd=tmp_path, check=True)

    return run


@pytest.fixture
def job(run, tmp_path):
    def job(name, *flags, task=TASK):
        environment = ["--env", "coppice_vm.harbor:CoppiceEnvironment"]
        place = ["--jobs-dir", "jobs", "--job-name", name]
        run("harbor", "run", "--path", task, *environment, *place, *flags)
        results = tmp_path.glob(f"jobs/{name}/*/result.json")
        return {result.parent: json.loads(result.read_text()) for result in results}

    return job


def rewards(trials):
    assert [trial["exception_info"] for trial in trials.values()] == [None] * len(trials)
    return [trial["verifier_result"]["rewards"]["reward"] for trial in trials.values()]


def disks():
    return sorted(Path(os.environ["COPPICE_HOME"]).glob("images/disks/harbor-*/*"))


def test_a_task_is_built_once_and_each_attempt_is_judged_alone(base, job):
    solved = job("solved", "--agent", "oracle", "--n-attempts", "2", "--n-concurrent", "2")
    assert rewards(solved) == [1, 1]
    untouched = job("untouched", "--agent", "nop")
    assert rewards(untouched) == [0]
    assert len({(trial / "verifier/build-id").read_text() for trial in solved | untouched}) == 1
    assert len(disks()) == 1
    assert not Monitor().sandboxes({"harbor-task": None})


def test_a_task_with_a_compose_file_is_refused_by_name(job, tmp_path, capfd):
    task = shutil.copytree(TASK, tmp_path / "task")
    task.joinpath("environment/docker-compose.yaml").write_text("services: {main: {}}\n")
    with pytest.raises(subprocess.CalledProcessError):
        job("refused", "--agent", "oracle", task=task)
    assert "does not support a task with a Compose" in " ".join(capfd.readouterr().err.split())


def test_commands_files_and_networks_are_as_harbor_expects(run):
    run("python", PACKAGE / "tests/harbor_environment.py")


def test_the_adapters_types_agree_with_harbors(run):
    flags = ["--strict", "--follow-untyped-imports", "--follow-imports=silent"]
    run("mypy", *flags, PACKAGE / "coppice_vm/harbor.py")
