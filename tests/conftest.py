import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from fedcore.executors import Processes
from fedcore.executors.fork_server import KeptServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run side by side, and OpenMP's waiting threads would spin on each other's cores.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def one_fork_server():
    """As if all tests shared one `with Processes()` block, so torch is imported once for them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Processes, "_kept", kept := KeptServer())
        yield
    kept.close()


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets that FEDCORE_DATA names."""
    folder = os.environ.get("FEDCORE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set FEDCORE_DATA to a folder of the public data sets")
    return Path(folder)


@pytest.fixture
def anyio_backend():
    return "asyncio"
