import math
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedcore import (
    ClientData,
    Context,
    TestResult,
    TrainResult,
    errors,
    events,
    federate,
    strategies,
)
from fedcore.checkpointing import KeepEvery
from tests import small


def set_last(model, tensor):
    model[-1].bias = nn.Parameter(tensor)


FAULTS = {
    "NaN": (lambda m: m[-1].bias.data[-1:].fill_(math.nan), "'4.bias' has non-finite"),
    "Inf": (lambda m: m[1].running_var.fill_(math.inf), "'1.running_var' has non-finite"),
    "huge": (lambda m: m[0].weight.data.fill_(3e38), "too large"),
    "shape": (lambda m: set_last(m, torch.zeros(1)), "wrong shape: float32[1], not float32[2]"),
    "dtype": (lambda m: m.double(), "wrong dtype"),
    "missing": (lambda m: setattr(m[-1], "bias", None), "'4.bias' is missing"),
    "extra": (lambda m: setattr(m, "more", nn.Parameter(torch.ones(1))), "unexpected tensor"),
    "negative": (lambda m: TrainResult(examples=-1), "is negative"),
    "too many": (lambda m: TrainResult(examples=10**9 + 1), "above max_examples"),
    "no count": (lambda m: TrainResult(examples=math.nan), "not a whole number"),
    "raises": (lambda m: 1 / 0, "ZeroDivisionError"),
    "exits": (lambda m: sys.exit(3), "SystemExit: 3"),
}


def faulty(fault, bad=("c1",), rounds=None):
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        result = small.train(model, data, context)
        if context.client in bad and (rounds is None or context.round in rounds):
            spoiled = fault(model)
            return spoiled if isinstance(spoiled, TrainResult) else result
        return result

    return train


def without_c1(**settings):
    rest = {name: data for name, data in small.clients().items() if name != "c1"}
    return small.federation(clients=rest, **settings).run()


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_client_costs_one_update(name):
    fault, words = FAULTS[name]
    result, clean = small.federation(faulty(fault)).run(), without_c1()
    assert result.weights_sha256 == clean.weights_sha256
    assert result.metrics == clean.metrics
    failed = name in ("raises", "exits")
    bad = result.store.events(events.ClientFailed if failed else events.UpdateRejected)
    assert [(event.client, event.round) for event in bad] == [("c1", 1), ("c1", 2), ("c1", 3)]
    assert words in (bad[0].error if failed else bad[0].reason)
    assert not failed or "Traceback" in bad[0].error


@pytest.mark.parametrize("strategy", [strategies.Median(), strategies.FedAdam()])
def test_no_strategy_sees_a_bad_update(strategy):
    result = small.federation(faulty(FAULTS["NaN"][0]), strategy=strategy).run()
    assert result.weights_sha256 == without_c1(strategy=strategy).weights_sha256


def test_zero_examples_weigh_nothing():
    result = small.federation(faulty(lambda m: TrainResult(loss=9, examples=0))).run()
    clean = without_c1()
    assert (result.weights_sha256, result.metrics) == (clean.weights_sha256, clean.metrics)


def test_the_state_of_a_rejected_update_is_rolled_back():
    store = small.federation(faulty(FAULTS["NaN"][0], rounds=[2])).run().store
    visits = [e for e in store.events(events.MetricRecorded) if e.name == "visits"]
    assert [e.value for e in visits if e.client == "c1"] == [1, 2]


def test_state_that_cannot_be_saved_fails_its_client_by_name():
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        context.state["model"] = model
        return TrainResult()

    with pytest.raises(errors.AllClientsFailed, match=r"\['model'\] is a Sequential"):
        small.federation(train).run()


def test_odd_metrics_never_end_a_run():
    odd = {
        "text": "fine",
        "vector": torch.ones(3),
        "scalar": torch.tensor(2.0, requires_grad=True),
        "nothing": None,
        "nested": {"deep": True},
        7: 10**400,
        "\ud800": 1,
        "visits": math.nan,
    }
    metrics = small.federation(faulty(lambda m: TrainResult("low", odd))).run().metrics["train"]
    assert math.isfinite(metrics.pop("loss"))
    assert metrics == {"visits": 3, "scalar": 2, "nested/deep": 1, "?": 1}


def test_a_round_below_its_quorum_keeps_the_old_model_and_states():
    trainer = faulty(FAULTS["NaN"][0], rounds=[2])
    result = small.federation(trainer, quorum=4, checkpointing=KeepEvery(1)).run()
    store = result.store
    assert small.same(store.load(1), store.load(2))
    assert not small.same(store.load(2), store.load(3))
    assert "below the quorum of 4" in store.events(events.RoundCompleted)[1].skipped
    assert result.metrics["train"]["visits"] == 2


def test_a_broken_trainer_raises_at_once_with_its_traceback():
    calls = []
    trainer = faulty(lambda m: calls.append(1) or 1 / 0, bad=small.clients())
    with pytest.raises(errors.AllClientsFailed, match=r"(?s)round 1.*Traceback.*ZeroDivision"):
        small.federation(trainer, rounds=1000).run()
    assert len(calls) == 4


def test_a_cohort_that_holds_only_a_bad_client_does_not_end_the_run():
    result = small.federation(faulty(FAULTS["raises"][0]), cohort=1, rounds=12).run()
    assert result.rounds == 12
    assert result.store.events(events.ClientFailed)


def test_in_process_a_slow_call_fails_once_it_returns():
    trainer = faulty(lambda m: time.sleep(1.1))
    store = small.federation(trainer, rounds=1, client_timeout=1).run().store
    assert (
        "client_timeout=1" in {e.client: e.error for e in store.events(events.ClientFailed)}["c1"]
    )


def test_a_tester_that_fails_on_a_client_is_an_event_and_centrally_an_error():
    @federate.tester.pytorch
    def broken(model: nn.Module, data: DataLoader) -> TestResult:
        raise KeyError("label")

    clients = small.clients() | {"tested": ClientData(small.rows(4), test=small.rows(4))}
    store = small.federation(tester=broken, clients=clients, test_data=None).run().store
    assert {(e.client, e.split) for e in store.events(events.ClientFailed)} == {("tested", "test")}
    with pytest.raises(errors.RunFailed, match=r"(?s)central test.*KeyError"):
        small.federation(tester=broken).run()


def test_over_selection_closes_the_round_at_its_goal():
    trainer = faulty(FAULTS["raises"][0], bad=("c0",))
    store = small.federation(trainer, cohort=2, over_select=2, rounds=2).run().store
    assert [e.accepted for e in store.events(events.RoundCompleted)] == [2, 2]
    for round in (1, 2):
        kinds = events.UpdateAccepted, events.UpdateRejected, events.ClientFailed
        assert sorted(e.client for e in store.events(*kinds, round=round)) == list(small.clients())
