import pytest
from probes import LabProbe, Probe, has_kvm

from coppice_vm import Sandbox


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow tests too")
    parser.addoption("--gateway", action="store_true", help="use COPPICE_URL, and start no monitor")


def pytest_collection_modifyitems(config, items):
    def is_long(item):
        # The checks that others wrote cannot be marked.
        listed = item.originalname in getattr(item.module, "LONG", ())
        return listed or item.get_closest_marker("long")

    def is_left_out(item):
        needs_monitor = "probe" in item.fixturenames
        return (is_long(item) and not config.getoption("long")) or (
            needs_monitor and config.getoption("gateway")
        )

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture
def box():
    """Linux, in the monitor that the SDK starts by itself."""
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Makes a probe's monitor the one of this test, and of the programs that it starts."""
    probe = (Probe if has_kvm() else LabProbe)(tmp_path)
    probe.start()
    monkeypatch.setenv("COPPICE_SOCKET", str(probe.socket))
    yield probe
    probe.stop()
