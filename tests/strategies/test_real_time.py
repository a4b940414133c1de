"""FedBuff in real time. `InProcess` answers in the order of asking, so the arrivals are known."""

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from fedcore import ClientData, Context, TrainResult, errors, events, federate, privacy
from fedcore.strategies import FedAvg, FedBuff, Median
from tests import small


@federate.trainer.pytorch
def halfway(model: nn.Module, data: Dataset, context: Context) -> TrainResult:
    """To the client's own number."""
    model.weight.data.lerp_(torch.tensor(float(context.client)), 0.5)
    model.seen.fill_(context.client)
    return TrainResult()


def federation(strategy, trainer=halfway, **settings):
    (model := nn.Linear(1, 1, bias=False)).register_buffer("seen", torch.zeros(()))
    nn.init.zeros_(model.weight)
    clients = {number: ClientData(small.rows(number)) for number in (1, 2, 3, 4, 5)}
    defaults = {"model": model, "clients": clients, "strategy": strategy, "rounds": 8}
    return small.federation(trainer, None, **defaults | settings)


@pytest.mark.parametrize("cohort", [3, 5])
def test_each_update_counts_from_the_weights_that_it_set_out_with(cohort):
    result = federation(FedBuff(buffer=2, real_time=True), cohort=cohort).run()
    versions = [0.0]
    for round in range(1, 9):
        updates = result.store.events(events.UpdateAccepted, round=round)
        assert len({each.client for each in updates}) == 2
        rows = sum(each.client for each in updates)
        steps = [
            e.client / rows * (e.client - versions[-1 - e.staleness]) / 2 / (1 + e.staleness) ** 0.5
            for e in updates
        ]
        versions.append(versions[-1] + sum(steps))
    assert max(each.staleness for each in result.store.events(events.UpdateAccepted)) >= 1
    assert result.weights["weight"].item() == pytest.approx(versions[-1])
    assert result.weights["seen"].item() == pytest.approx(sum(e.client**2 for e in updates) / rows)


def test_a_buffer_of_all_clients_is_fedavg():
    weights = federation(FedBuff(buffer=5, real_time=True)).run().weights
    torch.testing.assert_close(weights, federation(FedAvg()).run().weights)


def test_an_update_that_is_too_stale_is_left_out_without_a_warning():
    result = federation(FedBuff(buffer=1, max_staleness=1, real_time=True), rounds=30).run()
    assert max(each.staleness for each in result.store.events(events.UpdateAccepted)) == 1
    assert "max_staleness" in result.store.last(events.UpdateRejected).reason
    assert "update-rejected" not in small.codes(result)


def test_failing_clients_cost_their_updates_and_a_broken_trainer_ends_the_run(tmp_path):
    def failing(*bad):
        @federate.trainer.pytorch
        def train(model: nn.Module, data: Dataset, context: Context) -> TrainResult:
            assert context.client not in bad
            return halfway(model, data, context)

        strategy = FedBuff(buffer=3, real_time=True) | Median()
        return federation(strategy, train, run_dir=tmp_path / str(len(bad)))

    result = failing(2).run()
    assert {each.accepted for each in result.store.events(events.RoundCompleted)} == {3}
    assert failing(2).replay().first_difference is None
    with pytest.raises(errors.AllClientsFailed):
        failing(1, 2, 3, 4, 5).run()


@pytest.mark.parametrize(
    "settings",
    [
        {"privacy": privacy.SecureAggregation()},
        {"privacy": privacy.CentralDP(epsilon=1, delta=1e-5, clip=1)},
        {"round_deadline": 1},
    ],
)
def test_what_needs_to_know_a_round_in_advance_is_refused(settings):
    with pytest.raises(errors.UnsoundMix):
        federation(FedBuff(real_time=True), **settings)


def test_a_simulated_clock_is_refused():
    with pytest.raises(errors.InvalidInput, match="simulated clock"):
        FedBuff(real_time=True, speeds={1: 1.0})
