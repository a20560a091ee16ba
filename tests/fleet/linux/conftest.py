import pytest
from fleets import Fleet


@pytest.fixture(scope="session")
def fleet():
    """Three nodes whose guest is Linux."""
    with Fleet() as fleet:
        yield fleet
