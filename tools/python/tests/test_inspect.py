"""Inspect's own self-check, unmodified, and whole evaluations."""

import subprocess
import sys
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import (
    SandboxEnvironmentSpec,
    SandboxUnavailableError,
    override_sandbox_output_limit,
)
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from coppice_vm import BadRequest, Monitor
from coppice_vm.inspect import CoppiceConfig, CoppiceSandboxEnvironment

LONG = set(vars(self_check))


async def sample(config):
    environments = await CoppiceSandboxEnvironment.sample_init("test", config, {})
    yield environments["default"]
    await CoppiceSandboxEnvironment.sample_cleanup("test", config, environments, False)


@pytest.fixture
async def sandbox_env():
    # Three of the checks expect a file's mode to stop the default user, which cannot be root then.
    async for environment in sample(CoppiceConfig(user="user")):
        yield environment


@pytest.fixture
async def as_root():
    async for environment in sample("default"):
        yield environment


async def test_the_default_user_is_root_and_others_can_still_run(as_root):
    assert (await as_root.exec(["pwd"])).stdout == "/root\n"
    assert (await as_root.exec(["pwd"], user="user")).stdout == "/home/user\n"
    assert "absent" in (await as_root.exec(["pwd"], cwd="absent")).stderr
    with override_sandbox_output_limit(9):
        assert (await as_root.exec(["seq", "999"])).stdout == "\n998\n999\n"
    await as_root.sandbox.delete()
    with pytest.raises(SandboxUnavailableError):
        await as_root.exec(["true"])


async def test_a_sample_that_cannot_start_leaves_no_sandbox():
    with pytest.raises(BadRequest):
        await CoppiceSandboxEnvironment.sample_init("bad", CoppiceConfig(user="absent"), {})
    assert not any(box.labels.get("inspect-task") == "bad" for box in Monitor().sandboxes())


def evaluate(tmp_path, sandbox, **options):
    def reply(messages, *_):
        if messages[-1].role == "tool":
            return ModelOutput.from_content("mockllm", messages[-1].text)
        return ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat given made; echo $V"})

    samples = [
        Sample("go", target=f"{n}setvalue", files={"given": f"{n}"}, setup="printf set >made")
        for n in range(2)
    ]
    solver = [use_tools(bash()), generate()]
    task = inspect_ai.Task(samples, solver=solver, scorer=includes(), sandbox=sandbox)
    model = get_model("mockllm/model", custom_outputs=lambda *all: counted(reply(*all)))
    (log,) = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none", **options)
    assert log.status == "success", log.error
    return log


def counted(output):
    # Otherwise Inspect would download a tokenizer.
    output.usage = inspect_ai.model.ModelUsage()
    return output


def left():
    return [box for box in Monitor().sandboxes() if "inspect-task" in box.labels]


def test_an_evaluation_gives_each_sample_a_sandbox_and_deletes_it(tmp_path):
    config = CoppiceConfig(env={"V": "value"}, cwd="/tmp")
    log = evaluate(tmp_path, SandboxEnvironmentSpec("coppice", config))
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert inspect_ai.log.read_eval_log(log.location).eval.sandbox.config == config
    assert not left()


def test_sandboxes_that_were_kept_last_until_they_are_cleaned_up(tmp_path):
    evaluate(tmp_path, "coppice", sandbox_cleanup=False, limit=1)
    assert [box.leased for box in left()] == [False]
    # Through the entry point, since this program has not imported the provider.
    command = [Path(sys.executable).with_name("inspect"), "sandbox", "cleanup", "coppice"]
    subprocess.run(command, check=True)
    assert not left()
