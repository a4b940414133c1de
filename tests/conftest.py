import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
