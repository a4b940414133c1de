import pytest

from tests.adapters.http.rig import Rig, simulate


@pytest.fixture
def rig():
    with Rig() as made:
        yield made


@pytest.fixture(scope="session")
def simulated():
    return simulate()
