"""A local cluster, as its operator and its clients see it."""

import json
import os
import shlex
import subprocess
from pathlib import Path

from support import CHECKOUT, eventually

from coppice_vm import Monitor, NotFound, Sandbox

NODES = [f"coppice-node-{number}" for number in range(3)]
CLUSTER = CHECKOUT / "tools/cluster"


def run(*words, **options):
    done = subprocess.run(words, text=True, capture_output=True, **options)
    assert done.returncode == 0, f"{words}: {done.stderr}"
    return done.stdout


def sandbox(**options):
    """One that no lease ends."""
    return Sandbox.create(detached=True, **options)


def say(box, command):
    return box.run(command, check=True).stdout.strip()


class Fleet:
    def __init__(self, *flags):
        self.flags = flags
        self.folder = Path(os.environ["COPPICE_HOME"], "cluster")
        self.broken = set()

    def __enter__(self):
        # Only one can be up.
        run(CLUSTER, "down")
        for line in run(CLUSTER, "up", *self.flags).splitlines():
            name, value = shlex.split(line)[1].split("=", 1)
            os.environ[name] = value
        self.url = os.environ["COPPICE_URL"]
        self.monitor = Monitor()
        return self

    def __exit__(self, *error):
        run(CLUSTER, "down")

    def reset(self):
        for name in list(self.broken):
            self.mend(name)
        for log in self.folder.glob("logs/coppice-*.log"):
            lines = [line for line in log.open() if " status=" not in line]
            print(f"== {log.name}", "".join(lines[-25:]), sep="\n")
        eventually(self.answers)
        for node in self.nodes():
            if node["state"] in ("draining", "drained"):
                run("coppice", "node", "uncordon", node["name"])
        self.await_whole()
        for info in self.monitor.sandboxes():
            try:
                Sandbox.connect(info.id).delete()
            except NotFound:
                pass
        for snapshot in self.monitor.snapshots():
            if snapshot.parent or snapshot.name:
                self.monitor.delete_snapshot(snapshot.id)

    def answers(self):
        command = ["kubectl", "get", "--raw=/readyz", "--request-timeout=2s"]
        return subprocess.run(command, capture_output=True).returncode == 0

    def await_whole(self):
        eventually(lambda: [node["state"] for node in self.nodes()] == ["ready"] * 3)
        eventually(lambda: len(self.ready_pods()) == 5)

    def nodes(self):
        return json.loads(run("coppice", "node", "ls", "--json"))["nodes"]

    def state_of(self, name):
        return {node["name"]: node["state"] for node in self.nodes()}.get(name)

    def await_copies(self):
        """Until the registry has every suspended sandbox and lasting snapshot that there is now."""
        count = len(self.monitor.sandboxes())
        named = sum(bool(snapshot.name) for snapshot in self.monitor.snapshots())

        def is_copied():
            nodes = self.nodes()
            is_counted = sum(node["sandboxes"] for node in nodes) == count
            is_counted &= sum(node["snapshots"] for node in nodes) >= named
            is_counted &= sum(node["running"] for node in nodes) == self.running()
            return is_counted and not any(node["uncopied"] for node in nodes)

        eventually(is_copied)

    def running(self):
        return sum(info.state == "running" for info in self.monitor.sandboxes())

    def ready_pods(self):
        pods = json.loads(run("kubectl", "get", "pods", "--output=json"))["items"]
        ready = {"type": "Ready", "status": "True"}.items()
        return [
            pod["metadata"]["name"]
            for pod in pods
            if "deletionTimestamp" not in pod["metadata"]
            and any(ready <= it.items() for it in pod["status"].get("conditions", []))
        ]

    def gateways(self):
        return [name for name in self.ready_pods() if "gateway" in name]

    def metric(self, name):
        """Its sum over the nodes."""
        total = 0
        for node in NODES:
            path = f"/api/v1/namespaces/coppice/pods/{node}:7782/proxy/metrics"
            lines = run("kubectl", "get", f"--raw={path}").splitlines()
            total += sum(
                float(line.split()[-1]) for line in lines if line.startswith(name)
            )
        return total

    def requests_to_api_server(self):
        """Those of the fleet's own service accounts, so far."""
        return [json.loads(line) for line in (self.folder / "logs/audit.jsonl").open()]

    def on(self, node, **options):
        """A new sandbox there. The others that this takes stay, so that the next goes elsewhere."""
        while (box := sandbox(**options)).info().node != node:
            pass
        return box

    def drain(self, node):
        run("coppice", "node", "drain", node, timeout=900)

    def cordon(self, node):
        """Starts a drain, and does not wait for it."""
        run("kubectl", "annotate", "pod", node, "coppice.internal/cordoned=true")

    def break_(self, how, name):
        self.broken.add(name)
        run(CLUSTER, how, name)

    def erase(self, name):
        run(CLUSTER, "erase", name)

    def mend(self, name):
        run(CLUSTER, "mend", name)
        self.broken.discard(name)
