"""A host on the cluster's network, with one program that can be killed or cut off."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import layout

RESTART_PAUSE = 1


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def make_network() -> None:
    subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True)
    ip("link", "set", "lo", "up")
    ip("link", "add", "hub", "address", "02:00:00:00:00:01", "type", "bridge")
    ip("address", "add", f"{layout.BRIDGE}/24", "dev", "hub")
    ip("link", "set", "hub", "up")


class Machine:
    def __init__(self, folder: Path, name: str, address: str) -> None:
        self.folder = folder
        self.name = name
        self.address = address
        self.link = "link" + address.rsplit(".", 1)[1]
        self.process: subprocess.Popen[bytes] | None = None
        self.started = 0.0
        self.fault = ""
        ip("netns", "add", self.link)
        ip(
            "link",
            "add",
            self.link,
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            self.link,
        )
        ip("link", "set", self.link, "master", "hub", "up")
        ip("-netns", self.link, "address", "add", f"{address}/24", "dev", "eth0")
        ip("-netns", self.link, "link", "set", "eth0", "up")
        ip("-netns", self.link, "link", "set", "lo", "up")
        layout.state_file(folder, name).write_text("")

    def spawn(
        self,
        log_name: str,
        command: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
    ) -> subprocess.Popen[bytes]:
        enter = [
            f"--net=/run/netns/{self.link}",
            "unshare",
            "--pid",
            "--mount-proc",
            "--kill-child",
        ]
        with open(self.folder / "logs" / f"{log_name}.log", "a") as log:
            return subprocess.Popen(
                ["nsenter", *enter, *command], env=environment, stdout=log, stderr=log
            )

    def start(
        self,
        command: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.started = time.monotonic()
        self.process = self.spawn(self.name, command, environment)

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def is_due(self) -> bool:
        """Whether its program is to be started now."""
        has_paused = time.monotonic() > self.started + RESTART_PAUSE
        return has_paused and self.fault != "kill" and not self.is_running()

    def send(self, number: signal.Signals) -> None:
        """To the first process of its namespace."""
        if self.process is not None and self.is_running():
            pid = self.process.pid
            for child in layout.read_word(
                Path(f"/proc/{pid}/task/{pid}/children")
            ).split():
                os.kill(int(child), number)

    def follow_faults(self) -> None:
        wanted = layout.read_word(layout.fault_file(self.folder, self.name))
        if wanted == "kill":
            self.send(signal.SIGKILL)
        if wanted == self.fault or (wanted == "kill" and self.is_running()):
            return
        # Its packets vanish, as when a switch fails.
        ip(
            "link",
            "set",
            self.link,
            *(["nomaster"] if wanted == "cut" else ["master", "hub"]),
        )
        self.fault = wanted
        layout.state_file(self.folder, self.name).write_text(wanted)

    def remove(self) -> None:
        ip("link", "delete", self.link)
        ip("netns", "delete", self.link)
        layout.state_file(self.folder, self.name).unlink()
        layout.fault_file(self.folder, self.name).unlink(missing_ok=True)
