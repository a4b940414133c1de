import pytest

from tests.adapters.http.rig import Rig, simulate


@pytest.fixture
def rig(simulated):
    """The simulation goes first, so that no site spends its timeout on torch's lazy imports."""
    with Rig() as local:
        yield local


@pytest.fixture(scope="session")
def simulated():
    return simulate()
