"""Uses the environment as Harbor's agents do. test_harbor.py runs this, in an empty folder."""

import asyncio
from pathlib import Path
from unittest import TestCase

from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from coppice_vm import AsyncSandbox, FileNotFound
from coppice_vm.harbor import CoppiceEnvironment

raises = TestCase().assertRaisesRegex


async def check_commands(environment):
    result = await environment.exec("echo $PWD $USER $A $B; cat given; exit 3", env={"B": "b"})
    assert (result.stdout, result.return_code) == ("/work root a b\ngift", 3), result
    with environment.with_default_user(1000):
        assert (await environment.exec("echo $USER $PWD", cwd="/tmp")).stdout == "user /tmp\n"
    assert "absent" in (await environment.exec("true", user="absent")).stderr
    with raises(RuntimeError, "timed out after 1 "):
        await environment.exec("sleep 99", timeout_sec=1)
    heard = []

    async def listen(text, source):
        heard.append((source, text))

    with environment.scoped_output_callback(listen):
        await environment.exec("printf x >&2")
    assert heard == [("stderr", "x")], heard


async def check_files(environment):
    await environment.upload_file("environment/given", "/out/deep/file")
    await environment.exec("ln -s deep/file /out/inside; ln -s ../other /out/outside; ln -s out /l")
    for _ in range(2):
        await environment.download_dir("/l", "copy")
    assert sorted(path.name for path in Path("copy").iterdir()) == ["deep", "inside"]
    assert Path("copy/inside").read_text() == "gift"
    await environment.download_file("/out/inside", "new/file")
    assert Path("new/file").read_text() == "gift"
    with raises(FileNotFound, "absent"):
        await environment.download_file("/absent", "absent")
    assert not Path("absent").exists()


async def check_networks(environment):
    assert (await environment.sandbox.info()).network == "open"
    hosts = ["*.example.com", "203.0.113.0/24"]
    for policy, expected in [
        (NetworkPolicy(network_mode="allowlist", allowed_hosts=hosts), hosts),
        (NetworkPolicy(network_mode="no-network"), "none"),
    ]:
        await environment.set_network_policy(policy)
        assert (await environment.sandbox.info()).network == expected


async def main():
    Path("environment").mkdir()
    Path("environment/given").write_text("gift")
    environment = CoppiceEnvironment(
        environment_dir=Path("environment"),
        environment_name="direct",
        session_id="direct__env",
        trial_paths=TrialPaths(Path("trial")),
        task_env_config=EnvironmentConfig(docker_image="default", workdir="/work", env={"A": "a"}),
    )
    await environment.start(force_build=False)
    await check_networks(environment)
    await check_commands(environment)
    await check_files(environment)
    id = environment.sandbox.id
    await environment.stop(delete=False)
    kept = await AsyncSandbox.connect(id)
    assert not (await kept.info()).leased
    await kept.delete()


asyncio.run(main())
