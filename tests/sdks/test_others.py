"""The clients that are not E2B's Python package."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest
from conftest import PATIENCE
from mcp import Client
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

HERE = Path(__file__).parent


def remote(gateway):
    return os.environ | {"COPPICE_URL": gateway.url, "COPPICE_API_KEY": gateway.key}


def test_e2bs_javascript_packages():
    subprocess.run(["node", "--test", "e2b.test.js"], cwd=HERE, check=True)


@pytest.mark.long
def test_e2bs_javascript_package_builds_a_template_and_mounts_a_volume():
    subprocess.run(["node", "--test", "e2b-data.test.js"], cwd=HERE, check=True)


def test_our_typescript_sdk(gateway):
    subprocess.run(
        ["npm", "test"],
        cwd=HERE / "../../tools/typescript",
        env=remote(gateway),
        check=True,
    )


def test_the_command_copies_files_and_needs_no_home(gateway, tmp_path):
    def coppice(*words):
        env = remote(gateway) | {"COPPICE_HOME": str(tmp_path / "absent")}
        return subprocess.check_output(["coppice", *words], env=env, text=True).strip()

    (tmp_path / "notes").write_text("remote")
    box = coppice("up")
    coppice("cp", tmp_path / "notes", f"{box}:/srv")
    assert coppice("exec", box, "--", "cat", "/srv/notes") == "remote"
    coppice("rm", box)


def test_mcp_over_http_keeps_a_workspace_through_a_restart(gateway):
    async def call(tool, **arguments):
        async with create_mcp_http_client(
            {"Authorization": f"Bearer {gateway.key}"}
        ) as http:
            transport = streamable_http_client(gateway.url + "/mcp", http_client=http)
            async with Client(transport, read_timeout_seconds=PATIENCE) as client:
                return (await client.call_tool(tool, arguments)).content[0].text

    assert "new_workspace" in asyncio.run(call("run", command="true"))
    words = (
        asyncio.run(call("new_workspace")).replace('"', " ").replace(".", " ").split()
    )
    workspace = next(word for word in words if word.startswith("ws-"))
    asyncio.run(call("run", workspace=workspace, command="echo kept >notes"))
    gateway.kill()
    gateway.start(gateway.address)
    asyncio.run(
        call("run", workspace=workspace, command="rm notes; false", atomic=True)
    )
    assert "kept" in asyncio.run(call("read_file", workspace=workspace, path="notes"))
    asyncio.run(call("remove", workspace=workspace))


def test_the_typescript_example_writes_a_patch_that_gives_the_winners_tree(
    gateway, tmp_path
):
    tools = HERE.resolve().parents[1] / "tools"
    example = tools / "typescript/examples/best-of-n.js"
    assert len(example.read_text().splitlines()) < 30
    printed = subprocess.check_output(
        ["node", example], cwd=tmp_path, env=remote(gateway), text=True
    )
    assert printed == "passes before: false\nthe winner: check-and-sum.patch\n"
    subprocess.run([tools / "python/tests/check-fix"], cwd=tmp_path, check=True)
