import os

import pytest

from tests.adapters.cluster.sandbox import sandboxed

LAUNCHERS = ("SLURM", "KUBERNETES", "JOB_", "MASTER_", "RANK", "WORLD_SIZE", "FEDCORE_RANKS")


@pytest.fixture
def sandbox():
    with sandboxed() as box:
        yield box


@pytest.fixture
def launched(monkeypatch):
    """Sets a launcher's variables, in place of any that the tests themselves run under."""

    def launch(**variables):
        for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch
