import pytest
from probes import LabProbe, Probe, has_kvm

from coppice_vm import Sandbox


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


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Makes a probe's monitor the one of this test, and of the programs that it starts."""
    probe = (Probe if has_kvm() else LabProbe)(tmp_path)
    probe.start()
    monkeypatch.setenv("COPPICE_SOCKET", str(probe.socket))
    yield probe
    probe.stop()
