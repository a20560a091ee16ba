import pytest
from fleets import Fleet


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        slow = [item for item in items if item.get_closest_marker("long")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def probe_fleet():
    # With this cache, a guest's whole memory is not fetched unasked.
    values = [
        "capacity=8",
        "cacheMib=128",
        "lostAfterSeconds=8",
        "drainPatienceSeconds=10",
    ]
    with Fleet("--probe", *(f"--set=node.{value}" for value in values)) as fleet:
        yield fleet


@pytest.fixture
def fleet(probe_fleet):
    """Three nodes whose guest is the probe. It is whole and empty again after each test."""
    yield probe_fleet
    probe_fleet.reset()
