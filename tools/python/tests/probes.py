"""Monitors whose guest is the probe, which answers in milliseconds."""

import json
import os
import subprocess
import uuid
from pathlib import Path
from signal import SIGTERM

from support import BUILT, CHECKOUT, PATIENCE, eventually

from coppice_vm import Monitor, MonitorUnavailable

IMAGE = json.dumps({"kernel": str(BUILT / "coppice-probe"), "memory_mib": 32})
COMMAND = [BUILT / "coppice-vmm", "--api-sock", "api.sock", "--store", "store"]
LAB = CHECKOUT / "tools/lab"


def has_kvm():
    return Path("/dev/kvm").is_char_device() and os.access("/dev/kvm", os.R_OK | os.W_OK)


class Probe:
    """One on this host."""

    def __init__(self, folder: Path):
        # Too long for a socket's address.
        self.folder = folder / ("long " * 24)
        self.folder.joinpath("images").mkdir(parents=True)
        self.folder.joinpath("images/default.json").write_text(IMAGE)
        self.socket = self.folder / "api.sock"
        self.monitor = Monitor(self.socket)

    def start(self, *flags):
        folders = {"COPPICE_HOME": str(self.folder), "COPPICE_CACHE": str(self.folder)}
        self.process = subprocess.Popen(
            [*COMMAND, *flags], cwd=self.folder, env=os.environ | folders, stdin=subprocess.DEVNULL
        )
        eventually(self.answers)

    def answers(self):
        assert self.process.poll() is None
        try:
            return self.ids() is not None
        except MonitorUnavailable:
            return False

    def stop(self, signal=SIGTERM):
        if self.process.poll() is None:
            self.send(signal)
            self.process.wait(PATIENCE)
        self.socket.unlink(missing_ok=True)

    def send(self, signal):
        self.process.send_signal(signal)

    def ids(self):
        return {sandbox.id for sandbox in self.monitor.sandboxes()}


class LabProbe(Probe):
    """One in the lab, for a host with no KVM at all."""

    SCRIPT = """mkdir -p "$0/images" && cd "$0" && rm -f api.sock && echo "$1" >images/default.json
        shift && echo $$ && COPPICE_HOME=$0 COPPICE_CACHE=$0 exec "$@" --time-scale 10"""

    def __init__(self, folder: Path):
        super().__init__(folder)
        self.inside = f"/tmp/{uuid.uuid4()}"

    def start(self, *flags):
        command = [LAB, "run", "--", "sh", "-ec", self.SCRIPT, self.inside, IMAGE, *COMMAND]
        command += flags
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        self.pid = int(self.process.stdout.readline())
        subprocess.run([LAB, "forward", self.socket, f"{self.inside}/api.sock"], check=True)
        eventually(self.answers)

    def stop(self, signal=SIGTERM):
        super().stop(signal)
        self.process.stdout.close()

    def send(self, signal):
        # It may be ending by itself.
        subprocess.run([LAB, "run", "--", "kill", "-s", signal.name, str(self.pid)], check=False)
