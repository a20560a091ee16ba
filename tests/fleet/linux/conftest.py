import pytest
from fleets import Fleet


@pytest.fixture(scope="session")
def fleet():
    """Three nodes whose guest is Linux."""
    with Fleet("--set=images.tiny=10.88.0.3:5000/tiny:1") as fleet:
        yield fleet
