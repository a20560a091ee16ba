"""The commands of `tools/cluster`, which run on the host."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from . import layout
from .layout import CHECKOUT, NAMESPACE, Settings

PATIENCE = 600
PROBE_IMAGE = {"kernel": "/run/image/target/release/coppice-probe", "memory_mib": 64}
CHART_VALUES = [
    "image=localhost/coppice",
    f"registry.path={layout.REGISTRY}:{layout.REGISTRY_PORT}/coppice",
    "registry.plainHttp=true",
    "gateway.behindProxy=true",
    "node.cpuBaseline=host",
    "node.devices.userfaultfd=localhost/userfaultfd",
]


def wait_for(what: str, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        if time.monotonic() > deadline:
            sys.exit(f"coppice: gave up waiting for {what}")
        time.sleep(0.2)


def is_up(folder: Path) -> bool:
    """The supervisor holds a lock for as long as it lives."""
    try:
        with open(folder / "pid") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def start_supervisor(folder: Path, options: argparse.Namespace) -> dict[str, int]:
    """Returns the host's port for each relay."""
    names = ["gateway", "apiserver", "registry"]
    listeners = {
        name: socket.create_server(("127.0.0.1", 0), backlog=1024) for name in names
    }
    ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
    image = Path(options.home, "images/default.json")
    settings = Settings(
        kubernetes=options.kubernetes,
        registry=options.registry,
        cache=options.cache,
        default_image=json.dumps(PROBE_IMAGE) if options.probe else image.read_text(),
        probe=options.probe,
        token=secrets.token_hex(),
        listeners={name: listener.fileno() for name, listener in listeners.items()},
    )
    settings.save(folder)
    config = layout.kubeconfig(
        folder, f"127.0.0.1:{ports['apiserver']}", settings.token
    )
    (folder / "kubeconfig").write_text(config)
    namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    with (
        open(folder / "pid", "w") as lock,
        open(folder / "logs/supervisor.log", "w") as log,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [*namespaces, sys.executable, "-B", "-m", "cluster.supervisor", folder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno(), *settings.listeners.values()],
            start_new_session=True,
        )
        lock.write(str(supervisor.pid))
    return ports


def install(folder: Path, options: argparse.Namespace, gateway_port: int) -> str:
    """Does what docs/guides/fleet.md has an operator do. Returns the key."""
    environment = os.environ | {
        "KUBECONFIG": str(folder / "kubeconfig"),
        "COPPICE_HOME": str(folder / "operator"),
        "HOME": str(folder / "operator"),
        "PATH": f"{options.kubernetes}:{CHECKOUT}/target/release:{os.environ['PATH']}",
    }

    def attempt(*words: str | Path) -> subprocess.CompletedProcess[str]:
        if not is_up(folder):
            sys.exit(f"coppice: the cluster has ended. Its logs are in {folder}/logs")
        return subprocess.run(words, env=environment, text=True, capture_output=True)

    def run(*words: str | Path) -> str:
        done = attempt(*words)
        if done.returncode:
            sys.exit(f"coppice: {words[0]} failed: {done.stderr}")
        return done.stdout

    def ready_pods() -> int:
        conditions = "{.items[*].status.conditions[?(@.type=='Ready')].status}"
        return run("kubectl", "get", "pods", f"--output=jsonpath={conditions}").count(
            "True"
        )

    wait_for(
        "the API server",
        lambda: attempt("kubectl", "get", "--raw=/readyz").returncode == 0,
    )
    run("kubectl", "create", "namespace", NAMESPACE)
    run(
        "kubectl",
        "label",
        "namespace",
        NAMESPACE,
        "pod-security.kubernetes.io/enforce=restricted",
    )
    key = run("coppice", "key", "create").strip()
    run(
        "kubectl",
        "create",
        "secret",
        "generic",
        "coppice-keys",
        f"--from-file={folder}/operator/keys",
    )
    values = [
        *CHART_VALUES,
        f"gateway.domain=localhost:{gateway_port}",
        f"node.replicas={options.nodes}",
        *options.set,
    ]
    run(
        "helm",
        "install",
        "coppice",
        CHECKOUT / "tools/helm/coppice",
        *(f"--set={it}" for it in values),
    )
    wait_for(
        f"the pods, whose logs are in {folder}/logs",
        lambda: ready_pods() >= options.nodes + 2,
    )
    return key


def up(folder: Path, options: argparse.Namespace) -> None:
    if is_up(folder):
        sys.exit("coppice: a cluster is up already: run `tools/cluster down` first")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)
    for name in ["certificates", "faults", "logs", "operator", "states"]:
        (folder / name).mkdir()
    try:
        ports = start_supervisor(folder, options)
        key = install(folder, options, ports["gateway"])
    except BaseException:
        stop(folder)
        raise
    finally:
        os.chown(folder, options.owner, -1)
    variables = {
        "COPPICE_URL": f"http://127.0.0.1:{ports['gateway']}",
        "COPPICE_API_KEY": key,
        "KUBECONFIG": str(folder / "kubeconfig"),
        "COPPICE_CLUSTER_REGISTRY": f"127.0.0.1:{ports['registry']}",
    }
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


def stop(folder: Path) -> None:
    if is_up(folder):
        os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
        wait_for("the cluster to end", lambda: not is_up(folder))


def remove(folder: Path) -> bool:
    """A pod that is just ending may still write there."""
    shutil.rmtree(folder, ignore_errors=True)
    return not folder.exists()


def set_fault(folder: Path, name: str, fault: str) -> None:
    state = layout.state_file(folder, name)
    if "/" in name or not is_up(folder) or not state.exists():
        sys.exit(f"coppice: the cluster has no {name!r}")
    layout.fault_file(folder, name).write_text(fault)
    wait_for(name, lambda: layout.read_word(state) == fault)


def erase(folder: Path, name: str) -> None:
    if "/" in name or layout.read_word(layout.state_file(folder, name)) != "kill":
        sys.exit(f"coppice: kill {name!r} first")
    wait_for(name, lambda: remove(folder / "claims" / f"store-{name}"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/cluster")
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--owner", type=int, required=True)
    commands = parser.add_subparsers(dest="command", required=True)
    starting = commands.add_parser("up")
    starting.add_argument("--nodes", type=int, default=3)
    starting.add_argument("--probe", action="store_true")
    starting.add_argument("--set", action="append", default=[])
    for name in ["kubernetes", "registry", "cache"]:
        starting.add_argument(f"--{name}", required=True, help=argparse.SUPPRESS)
    commands.add_parser("down")
    for name in ["kill", "cut", "erase", "mend"]:
        commands.add_parser(name).add_argument("name")
    options = parser.parse_args()
    folder = options.home / "cluster"

    if options.command == "up":
        up(folder, options)
    elif options.command == "down":
        stop(folder)
        wait_for("its files to go", lambda: remove(folder))
    elif options.command == "erase":
        erase(folder, options.name)
    else:
        set_fault(
            folder, options.name, "" if options.command == "mend" else options.command
        )


main()
