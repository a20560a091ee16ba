import json
import os
import subprocess
from pathlib import Path

import pytest
from support import BUILT, eventually

from coppice_vm import Monitor, Sandbox


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow tests too")
    parser.addoption("--browser", metavar="TAR", help="run the browser example on this image")


def pytest_collection_modifyitems(config, items):
    wanted = {"long": config.getoption("long"), "browser": config.getoption("browser")}

    def is_left_out(item):
        marks = {mark.name for mark in item.iter_markers()}
        # The checks that others wrote cannot be marked.
        if item.originalname in getattr(item.module, "LONG", ()):
            marks.add("long")
        return any(mark in marks and not asked for mark, asked in wanted.items())

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture
def box():
    """Linux, in the monitor that the SDK starts by itself."""
    with Sandbox.create() as sandbox:
        yield sandbox


class Probe:
    """A monitor on this host, whose guest is the probe. It answers in milliseconds."""

    def __init__(self, folder: Path):
        # Too long for a socket's address.
        self.folder = folder / ("long " * 24)
        self.folder.joinpath("images").mkdir(parents=True)
        image = {"kernel": str(BUILT / "coppice-probe"), "memory_mib": 32}
        self.folder.joinpath("images/default.json").write_text(json.dumps(image))
        self.socket = self.folder / "api.sock"
        self.monitor = Monitor(self.socket)

    def start(self):
        folders = {"COPPICE_HOME": str(self.folder), "COPPICE_CACHE": str(self.folder)}
        command = [BUILT / "coppice-vmm", "--api-sock", "api.sock", "--store", "store"]
        self.process = subprocess.Popen(
            command, cwd=self.folder, env=os.environ | folders, stdin=subprocess.DEVNULL
        )
        eventually(self.socket.exists)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def ids(self):
        return {sandbox.id for sandbox in self.monitor.sandboxes()}


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Makes that monitor the one of this test, and of the programs that it starts."""
    probe = Probe(tmp_path)
    probe.start()
    monkeypatch.setenv("COPPICE_SOCKET", str(probe.socket))
    yield probe
    probe.stop()
