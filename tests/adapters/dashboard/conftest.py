import math

import pytest

from fedcore import events
from fedcore.checkpointing import KeepLastN
from tests.adapters.dashboard.runs import forged, played, troubled_run


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "finished"
    troubled_run(path, checkpointing=KeepLastN(2))
    return path


@pytest.fixture(scope="session")
def long_run(tmp_path_factory):
    """10,000 rounds of a falling loss, with one spike, one NaN and one slow client."""
    path = tmp_path_factory.mktemp("runs") / "long"
    odd = {4321: 50.0, 7777: math.nan}
    with forged(path) as log:
        log.commit(
            *(
                event
                for n in range(2, 10_001)
                for event in played(n, {f"c{n}": 1, "b": 1.2, "slow": 4}, loss=odd.get(n, 1 / n))
            ),
            events.PrivacySpent(2.5, 1e-6, round=10_000),
            events.RunFinished("completed", round=10_000),
        )
    return path
