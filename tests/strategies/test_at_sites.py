"""Strategies whose client half is rebuilt at real sites."""

import pytest

from fedcore.errors import InvalidInput
from fedcore.strategies import Ditto, FedDyn, QFedAvg
from tests.adapters.http.rig import Rig, simulate


@pytest.mark.parametrize("strategy", [Ditto() | FedDyn(0.1), QFedAvg(1, 0.1, loss="tester")])
def test_sites_give_the_bytes_and_the_tests_of_a_simulation(strategy):
    expected = simulate(strategy=strategy, rounds=2)
    with Rig() as rig:
        rig.join_all(rig.serve(coordinator := rig.coordinator()))
        result = rig.start(coordinator, strategy=strategy, rounds=2).result()
    assert result.weights_sha256 == expected.weights_sha256
    assert result.metrics["test"] == expected.metrics["test"]
    if len(strategy.stages) > 1:
        with pytest.raises(InvalidInput, match="never leaves its site"):
            result.client_model("east")
