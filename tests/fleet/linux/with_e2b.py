"""E2B's own client, whose sandbox is drained away under a command."""

import json
import subprocess

from e2b import Sandbox, Template

PATIENT = {"timeout": 3600, "request_timeout": 1200}


def coppice(*words):
    return json.loads(subprocess.check_output(["coppice", "--json", *words]))


def node_of(sandbox):
    (found,) = [
        it for it in coppice("ls")["sandboxes"] if it["id"] == sandbox.sandbox_id
    ]
    return found["node"]


template = Template().from_base_image().run_cmd("echo built >/home/user/mark")
Template.build(template, "marked", cpu_count=1, memory_mb=512, request_timeout=1200)
sandbox = Sandbox.create("marked", **PATIENT)
sandbox.files.write("/home/user/large", "x" * 1_000_000)
node = node_of(sandbox)
command = sandbox.commands.run("sleep 5; cat mark", background=True, **PATIENT)
coppice("node", "drain", node)
subprocess.run(["coppice", "node", "uncordon", node], check=True)
assert command.wait().stdout == "built\n"
assert node_of(sandbox) != node
assert sandbox.commands.run("wc -c <large", **PATIENT).stdout == "1000000\n"
assert sandbox.kill()
assert not sandbox.is_running()
