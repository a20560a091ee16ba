"""`coppice mcp`, as the official client and a model see it."""

import asyncio
import base64
import json
import os
import subprocess
import shutil
import tempfile
import unittest
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

from mcp import Client, MCPError, StdioServerParameters

PATIENCE_SECONDS = 900
PYTHON = Path(__file__).resolve().parents[2] / "tools/python"
HANDSHAKE = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def coppice(*words):
    done = subprocess.run(
        ["coppice", "--json", *words], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.1)


async def until_no_sandbox_is_left():
    await until(lambda: not coppice("ls")["sandboxes"])


class Model:
    def __init__(self, client):
        self.client = client

    async def call(self, tool, fails, arguments):
        result = await self.client.call_tool(tool, arguments)
        # As a model would, while the monitor starts.
        while result.is_error and "Call again" in result.content[0].text:
            result = await self.client.call_tool(tool, arguments)
        assert result.is_error == fails, result
        return result.content

    async def ok(self, tool, **arguments):
        return (await self.call(tool, False, arguments))[0].text

    async def fails(self, tool, **arguments):
        return (await self.call(tool, True, arguments))[0].text

    async def sh(self, command, **arguments):
        text = await self.ok("run", command=command, **arguments)
        return text.removesuffix("[exit code 0]").strip()


@asynccontextmanager
async def session(*flags, mode="auto"):
    server = StdioServerParameters(
        command="coppice", args=["mcp", *flags], env=dict(os.environ)
    )
    client = Client(server, mode=mode, read_timeout_seconds=PATIENCE_SECONDS)
    async with client:
        yield Model(client)


class Server(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        # Debug mode would remark on every wait for the command.
        asyncio.get_running_loop().set_debug(False)

    async def asyncTearDown(self):
        await until_no_sandbox_is_left()

    async def test_a_rollback_restores_files_variables_and_processes(self):
        async with session("--env", "GREETING=a b") as model:
            await model.ok("write_file", path="/srv/a b/notes?", content="draft é\n")
            await model.ok("run_code", code="x = 41")
            pid = await model.sh("sleep 9999 >/dev/null 2>&1 & echo $!")
            self.assertIn('"draft"', await model.ok("checkpoint", name="draft"))

            await model.sh(f"rm -r /srv/a*; kill {pid}")
            await model.ok("run_code", code="del x")
            await model.fails("read_file", path="/srv/a b/notes?")
            await model.ok("checkpoint", name="ruin")

            self.assertIn('"draft"', await model.ok("rollback", checkpoint="draft"))
            notes = await model.ok("read_file", path="/srv/a b/notes?")
            self.assertEqual(notes, "draft é\n")
            self.assertEqual(await model.ok("run_code", code="x + 1"), "[value]\n42")
            self.assertEqual(await model.sh(f"kill -0 {pid} && echo $GREETING"), "a b")

            await model.sh("touch /srv/later")
            self.assertIn('"draft"', await model.ok("rollback"))
            self.assertEqual(await model.sh("ls /srv"), "a b")
            await model.ok("rollback", checkpoint="start")
            self.assertEqual(await model.sh("ls /srv"), "")
            tree = await model.ok("tree")
            for line in [
                "- draft, after start",
                "- ruin, after draft",
                "main, on start",
            ]:
                self.assertIn(line, tree)

    async def test_a_failure_is_a_result_and_an_atomic_one_is_undone(self):
        async with session(mode="legacy") as model:
            script = "touch /srv/x; cat; echo bad >&2; exit 3"
            text = await model.fails("run", command=script, stdin="in", atomic=True)
            self.assertRegex(
                text, r"^in\n\[stderr]\nbad\n\[exit code 3]\n\[rolled back"
            )
            self.assertEqual(await model.sh("ls", cwd="/srv"), "")
            text = await model.fails("run", command="sleep 9999", timeout_seconds=0.2)
            self.assertIn("timed out", text)

            text = await model.fails("run_code", code="y = 1; 1 / 0", atomic=True)
            self.assertRegex(text, r"(?s)ZeroDivisionError.*rolled back")
            self.assertIn("NameError", await model.fails("run_code", code="y"))
            text = await model.ok("run_code", code="6 * 7", language="javascript")
            self.assertEqual(text, "[value]\n42")

    async def test_wrong_arguments_are_named(self):
        async with session() as model:
            for tool, arguments, cause in [
                ("run", {}, "command"),
                ("run", {"command": "true", "atomic": "yes"}, "atomic"),
                ("run", {"command": "true", "timeout": 1}, "timeout_seconds"),
                ("run", {"command": "true", "timeout_seconds": -1}, "timeout_seconds"),
                ("run", {"command": "true", "cwd": "/nowhere"}, "/nowhere"),
                ("run_code", {"code": "", "language": "cobol"}, "python"),
                ("read_file", {"path": "/etc/passwd", "start_line": 0}, "start_line"),
                ("read_file", {"path": "/bin/true"}, "not UTF-8 text"),
                ("checkpoint", {"name": "start"}, "already"),
                ("rollback", {"checkpoint": "never"}, "There are: start"),
                ("fork", {"count": 10**6}, "count"),
                ("remove", {"sandbox": "main"}, "only forks"),
            ]:
                self.assertIn(cause, await model.fails(tool, **arguments))
            with self.assertRaises(MCPError):
                await model.client.call_tool("teleport")
            self.assertEqual(await model.sh("echo on", atomic=None, cwd=None), "on")

    async def test_forks_go_their_own_ways_and_one_can_be_adopted(self):
        async with session() as model:
            await model.sh("echo shared >/srv/work")
            self.assertIn('"fork-1", "fork-2"', await model.ok("fork", count=2))
            forks = ["fork-1", "fork-2"]
            await asyncio.gather(
                *(model.sh(f"echo {f} >>/srv/work", sandbox=f) for f in forks)
            )
            self.assertEqual(await model.sh("cat /srv/work"), "shared")

            await model.ok("checkpoint", sandbox="fork-1", name="worse")
            await model.ok("checkpoint", sandbox="fork-2", name="better")
            await model.ok("rollback", checkpoint="better")
            for fork in forks:
                await model.ok("remove", sandbox=fork)
            self.assertEqual(await model.sh("cat /srv/work"), "shared\nfork-2")
            await model.ok("rollback", checkpoint="worse")
            self.assertEqual(await model.sh("cat /srv/work"), "shared\nfork-1")
            self.assertNotIn("fork", await model.ok("tree"))
            self.assertEqual(len(coppice("ls")["sandboxes"]), 1)
            await model.ok("rollback", checkpoint="checkpoint-1")
            self.assertEqual(await model.sh("cat /srv/work"), "shared")

    async def test_a_repository_goes_in_and_the_winners_patch_comes_out(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(PYTHON / "examples/durations", folder / "project")
        async with session("--folder", str(folder), "--cwd", "/work") as model:
            for fact in ["Debian", "root", "/work", "pytest", "no network", "pipe"]:
                self.assertIn(fact, model.client.instructions)
            await model.ok("copy_in", **{"from": "project", "to": "."})
            self.assertIn("3 failed", await model.fails("run", command="pytest"))
            await model.fails("fork", names=["a", "a"])
            forked = await model.ok("fork", names=["a", "b", "c"])
            _, start, *forks = forked.split('"')

            async def passes(fork, patch):
                arguments = {"sandbox": fork, "stdin": patch.read_text()}
                arguments["command"] = "git apply && pytest"
                return not (await model.client.call_tool("run", arguments)).is_error

            patches = sorted(PYTHON.glob("examples/patches/*"))
            verdicts = await asyncio.gather(*map(passes, forks[1::2], patches))
            self.assertEqual(verdicts, [False, True, False])
            await model.ok("adopt", fork="b")
            self.assertEqual(await model.ok("rollback"), 'Rolled back to "adopted-b".')
            self.assertIn("new file mode 100755", await model.ok("diff", since=start))
            await model.ok("diff", since=start, save_as="fix.patch")
            subprocess.run([PYTHON / "tests/check-fix"], cwd=folder, check=True)

            await model.sh("mkdir .git; touch .git/config")
            out = {"from": ".", "to": "project", "mirror": True}
            changes = await model.ok("copy_out", **out)
            for change in ['added "project/check"', "modified ", "deleted "]:
                self.assertIn(change, changes)
            self.assertIn("[no changes]", await model.ok("copy_out", **out))
            subprocess.run(["diff", "-r", "project", "wanted"], cwd=folder, check=True)
            await model.sh("ln -s / out")
            await model.ok("copy_out", **{"from": ".", "to": "project"})
            for path in ["../a", "/a", "project/out/a", "project/.git/hooks/a"]:
                await model.fails("copy_out", **{"from": "check", "to": path})
                await model.fails("copy_in", **{"from": path, "to": "a"})
                await model.fails("diff", since=start, save_as=path)

    async def test_a_server_is_broken_and_rolled_back_and_its_log_says_why(self):
        source = (
            "import socket\r\n"
            "server = socket.create_server(('', 8000))\r\n"
            "print('ready')\r\n"
            "while peer := server.accept()[0]:\r\n"
            "    peer.recv(9999); peer.sendall(b'HTTP/1.0 200\\n\\nwell'); peer.close()\r\n"
        )
        web = {"name": "web", "command": "python3 web.py", "port": 8000}
        async with session() as model:
            await model.ok("write_file", path="web.py", content=source)
            await model.ok("start_server", **web)
            url = (await model.ok("forward_port", port=8000)).split()[-1]
            await model.ok("checkpoint", name="working")

            edit = {"path": "web.py", "new_text": "import socket\nprint(typo)\nserver"}
            self.assertIn(
                "more than once",
                await model.fails("edit_file", old_text="peer", **edit),
            )
            await model.ok("edit_file", old_text="import socket\nserver", **edit)
            found = await model.ok("search", pattern="(?i)TYPO", glob="*.py")
            self.assertEqual(found, "./web.py:2:print(typo)")
            self.assertIn("exited with 1", await model.fails("start_server", **web))

            await model.ok("rollback")
            logs = await model.ok("logs", name="web")
            self.assertRegex(
                logs, r"(?s)^ready\n\[it is running]\n\[undone.*NameError.*typo"
            )
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(url, timeout=PATIENCE_SECONDS) as reply:
                self.assertEqual(reply.read(), b"well")
            self.assertEqual(
                await model.ok("search", pattern="typo"), "[nothing found]"
            )
            self.assertIn(
                "not found",
                await model.fails("start_server", name="a", command="absent"),
            )

    async def test_a_fork_does_not_move_where_a_bare_rollback_goes(self):
        async with session() as model:
            await model.ok("checkpoint", name="whole")
            await model.sh("touch /srv/broken")
            await model.ok("fork")
            self.assertIn('"whole"', await model.ok("rollback"))
            self.assertEqual(await model.sh("ls /srv"), "")

    async def test_workspaces_are_apart_and_need_no_session(self):
        async with session() as model:
            made = [await model.ok("new_workspace") for _ in range(2)]
            ours, theirs = ({"workspace": text.split('"')[1]} for text in made)
            await model.sh("echo ours >/srv/work", **ours)
            self.assertEqual(await model.sh("ls /srv", **theirs), "")
            self.assertEqual(await model.sh("ls /srv"), "")
            fork = (await model.ok("fork", **ours)).split('"')[3]
            await model.sh("echo fork >/srv/work", sandbox=fork, **ours)
            await model.ok("checkpoint", sandbox=fork, name="best one", **ours)
            await model.fails("rollback", checkpoint="best one", **theirs)

        for mode, target in [("auto", fork), ("legacy", "main")]:
            async with session(mode=mode) as model:
                self.assertEqual(await model.sh("cat /srv/work", **ours), "ours")
                await model.ok("rollback", checkpoint="best one", **ours)
                self.assertEqual(await model.sh("cat /srv/work", **ours), "fork")
                await model.sh("echo ours >/srv/work", **ours)
                await model.ok("remove", sandbox=target, **ours)
        async with session() as model:
            self.assertIn("no workspace", await model.fails("tree", **ours))
            await model.ok("remove", sandbox="main", **theirs)
        labels = [snapshot["labels"] for snapshot in coppice("tree")["snapshots"]]
        self.assertFalse([each for each in labels if "workspace" in each])

    async def test_the_sandbox_is_made_before_the_first_call(self):
        async with session():
            await until(lambda: coppice("ls")["sandboxes"])

    async def test_a_call_says_that_it_waits_for_an_image(self):
        images = Path(os.environ["COPPICE_HOME"], "images")
        # It never starts init, and so keeps its first user waiting.
        (images / "slow.json").write_text(
            '{"boot_args": "rootdelay=9999 rdinit=/none"}'
        )
        async with session("--image", "slow", "--memory", "128") as model:
            heard = asyncio.Queue()

            async def on_progress(progress, total, message):
                heard.put_nowait(message)

            call = asyncio.create_task(
                model.client.call_tool("tree", {}, progress_callback=on_progress)
            )
            message = await asyncio.wait_for(heard.get(), PATIENCE_SECONDS)
            self.assertIn("waiting for the sandbox's image", message)
            call.cancel()

    async def test_long_output_keeps_both_ends_and_a_long_file_comes_in_pages(self):
        async with session() as model:
            text = await model.sh("seq 1500000 | tee /srv/numbers")
            self.assertLess(len(text), 17_000)
            self.assertRegex(text, r"(?s)^1\n2\n.*bytes are left out.*\n1500000\n")
            saved = text.rsplit(" in ", 1)[1].split(",")[0]
            found = await model.ok("search", pattern="^500000$", path=saved)
            self.assertEqual(found, f"{saved}:500000:500000")
            colours = await model.sh(r"printf '1%%\r\033[1;32mdone\033[0m\r\n'")
            self.assertEqual(colours, "done")
            text = await model.ok("run_code", code="print('x' * 10**5); 'y' * 10**5")
            self.assertLess(len(text), 34_000)
            page = await model.ok(
                "read_file", path="/srv/numbers", start_line=70_000, max_lines=2
            )
            self.assertRegex(page, r"^70000\n70001\n\[.*start_line 70002]$")

    async def test_a_figure_and_a_picture_file_come_as_images(self):
        async with session() as model:
            code = (
                "import matplotlib.pyplot as plt\n"
                "figure = plt.figure(figsize=(1, 1)); figure.savefig('/srv/f.png')"
            )
            (figure,) = await model.call("run_code", False, {"code": code})
            (file,) = await model.call("read_file", False, {"path": "/srv/f.png"})
            for image in (figure, file):
                self.assertEqual(image.mime_type, "image/png")
                self.assertEqual(base64.b64decode(image.data)[1:4], b"PNG")

    async def test_a_cancelled_call_is_killed_and_an_atomic_one_undone(self):
        async with session() as model:
            await model.sh("true")
            heard = asyncio.Event()

            async def on_progress(*_):
                heard.set()

            arguments = {"command": "touch /srv/begun; sleep 9999", "atomic": True}
            arguments["timeout_seconds"] = 86400
            call = asyncio.create_task(
                model.client.call_tool("run", arguments, progress_callback=on_progress)
            )
            await asyncio.wait_for(heard.wait(), PATIENCE_SECONDS)
            call.cancel()
            # An atomic call that ran on would keep this one waiting.
            self.assertEqual(await model.sh("ls /srv; pgrep sleep || true"), "")

    async def test_a_users_sandbox_is_reached_only_when_it_is_given(self):
        theirs = coppice("up", "--name", "theirs")["id"]
        try:
            snapshot = coppice("checkpoint", "theirs")["id"]
            async with session() as model:
                for name in ["theirs", theirs]:
                    text = await model.fails("run", command="true", sandbox=name)
                    self.assertIn("no sandbox", text)
                text = await model.fails("rollback", checkpoint=snapshot)
                self.assertIn("no checkpoint", text)

            async with session("--sandbox", "theirs") as model:
                await model.ok("write_file", path="kept", content="by the model")
                await model.ok("fork")
            await until(lambda: len(coppice("ls")["sandboxes"]) == 1)
            kept = coppice("exec", "theirs", "--", "cat", "kept")
            self.assertEqual(kept["stdout"], "by the model")
        finally:
            coppice("rm", "theirs")

    async def test_a_session_whose_sandbox_was_removed_says_so_and_starts_afresh(self):
        async with session() as model:
            await model.ok("checkpoint", name="old")
            coppice("rm", coppice("ls")["sandboxes"][0]["id"])
            self.assertIn("afresh", await model.fails("run", command="true"))
            self.assertNotIn("old,", await model.ok("tree"))
            self.assertEqual(await model.sh("echo again"), "again")

    async def test_a_session_goes_on_after_its_monitor_was_stopped(self):
        async with session() as model:
            await model.ok("write_file", path="note", content="first")
            await model.ok("checkpoint", name="old")
            await model.ok("write_file", path="note", content="second")
            coppice("down")
            self.assertEqual(await model.sh("cat note"), "second")
            await model.ok("rollback", checkpoint="old")
            self.assertEqual(await model.sh("cat note"), "first")

    async def test_the_tools_are_described_in_plain_schemas_before_any_sandbox(self):
        async with session("--image", "absent", "--network", "a.example") as model:
            self.assertIn("a.example", model.client.instructions)
            tools = (await model.client.list_tools()).tools
            names = (
                "run run_code read_file write_file edit_file search start_server logs checkpoint"
                " rollback fork adopt diff remove tree new_workspace forward_port"
            )
            self.assertEqual([tool.name for tool in tools], names.split())
            for tool in tools:
                self.assertTrue(tool.description)
                for field in tool.input_schema["properties"].values():
                    self.assertIsInstance(field["type"], str)
                    self.assertTrue(field["description"])
            reading = [tool.name for tool in tools if tool.annotations.read_only_hint]
            self.assertEqual(reading, ["read_file", "search", "logs", "tree"])
            self.assertIn("absent", await model.fails("tree"))

    async def test_a_killed_server_wrote_only_protocol_and_leaves_no_sandbox(self):
        # The monitor's start, with all its notices, then falls within the call.
        coppice("down")
        pipe = subprocess.PIPE
        server = subprocess.Popen(
            ["coppice", "mcp"], stdin=pipe, stdout=pipe, text=True
        )
        self.enterContext(server)
        self.addCleanup(server.kill)
        for message in [
            {"id": 1, "method": "initialize", "params": HANDSHAKE},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": {"name": "fork"}},
        ]:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin)
        server.stdin.flush()
        replies = [json.loads(server.stdout.readline()) for _ in range(2)]
        self.assertEqual([reply["id"] for reply in replies], [1, 2])
        await until(lambda: coppice("ls")["sandboxes"])
        server.kill()
        await until_no_sandbox_is_left()


if __name__ == "__main__":
    unittest.main(verbosity=2)
