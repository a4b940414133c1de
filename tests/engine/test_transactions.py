"""An aborted round leaves no trace, server hooks are seeded, and the final model is tested."""

import pytest
import torch

from fedcore import errors, events, open_run, strategies
from fedcore.ports.stage import Stage
from fedcore.stopping import TargetMetric
from tests import small


class AbortSecond(Stage):
    def step(self, delta, total, server):
        server.state["steps"] = server.state.get("steps", 0) + 1
        if server.round == 2:
            raise errors.RoundAborted("a check failed")
        server.log("steps", server.state["steps"])
        return delta


@pytest.mark.parametrize("base", [strategies.FedAvgM, strategies.FedAdam, strategies.FedYogi])
def test_an_aborted_round_is_as_one_that_had_no_quorum(base):
    def fail_in_the_second(model, context):
        assert (context.round, context.client) != (2, "c0")

    aborted = small.federation(strategy=base() | AbortSecond(), rounds=4).run()
    starved = small.federation(
        small.doing(fail_in_the_second), strategy=base(), rounds=4, quorum=4
    ).run()
    assert aborted.weights_sha256 == starved.weights_sha256
    assert aborted.store.series("steps", "train") == {1: 1, 3: 2, 4: 3}
    assert small.codes(aborted) == ["round-skipped"]


class Jitter(Stage):
    def step(self, delta, total, server):
        server.log("drawn", noise := torch.randn((), generator=server.generator).item())
        return {name: tensor + 0.01 * noise for name, tensor in delta.items()}


def test_a_server_hook_draws_the_same_through_a_restart_and_anew_in_each_round(tmp_path):
    def drawn(**settings):
        return small.federation(strategy=Jitter(), **settings).run().store.series("drawn", "train")

    drawn(rounds=1, run_dir=tmp_path)
    assert drawn(run_dir=tmp_path) == drawn()
    assert len({*drawn().values(), *drawn(seed=1).values()}) == 6


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({"rounds": 7}, 7),
        ({"rounds": 9, "stopping": TargetMetric("visits", 3, "highest", "train")}, 3),
    ],
    ids=["by rounds", "by a rule"],
)
def test_the_final_model_is_tested_whatever_test_every_is(settings, last, tmp_path):
    result = small.federation(test_every=5, run_dir=tmp_path, **settings).run()
    own = small.evaluate(result.model.eval(), small.rows(40, 99))
    assert (result.rounds, result.metrics["test"]["loss"]) == (last, own.loss.item())
    again = small.federation(test_every=5, run_dir=tmp_path, **settings).run()
    assert again.metrics == result.metrics
    with open_run(tmp_path) as store:
        assert store.count(events.ModelTested) == (last == 3)
