"""One gateway for all the tests, and every client's settings pointed at it before it runs."""

import os
import subprocess
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

# Enough for an emulated guest on a busy host.
PATIENCE = 600
PATIENT = {"timeout": 3600, "request_timeout": PATIENCE}


class Gateway:
    def __init__(self):
        # No sandbox of these tests has a network.
        config = Path(os.environ["COPPICE_HOME"], "gateway.toml")
        config.write_text("[defaults]\nnetwork = 'none'\n")
        self.key = subprocess.check_output(
            ["coppice", "key", "create"], text=True
        ).strip()
        self.start("127.0.0.1:0")

    def start(self, address):
        command = ["coppice", "gateway", "--listen", address]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        with self.process.stdout as greeting:
            self.url = greeting.readline().strip()
        assert self.url, "the gateway did not start"
        self.address = self.url.removeprefix("http://")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def request(self, method, path, **options):
        options.setdefault("headers", {"X-API-KEY": self.key})
        return httpx.request(method, self.url + path, timeout=PATIENCE, **options)

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) >> 10


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run the slow tests, and move 1 GiB"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        slow = [item for item in items if item.get_closest_marker("long")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def gateway():
    gateway = Gateway()
    os.environ.update(
        E2B_API_URL=gateway.url,
        E2B_SANDBOX_URL=gateway.url,
        E2B_VOLUME_API_URL=gateway.url,
        E2B_API_KEY=gateway.key,
    )
    # The first use boots the image, which takes longer under emulation than some clients wait.
    Sandbox.create(**PATIENT).kill()
    yield gateway
    gateway.kill()


@pytest.fixture
def box():
    with Sandbox.create(envs={"GREETING": "hello"}, **PATIENT) as sandbox:
        yield sandbox
