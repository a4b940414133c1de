"""A large model's updates take a shorter way into the sum, which must not show in any result."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from fedcore import (
    ClientData,
    Context,
    Federation,
    FLTask,
    TrainResult,
    errors,
    events,
    executors,
    federate,
)
from fedcore.work import sums, validation
from tests import small


@federate.trainer.pytorch
def train(model: nn.Module, data: Dataset, context: Context, faults: dict) -> TrainResult:
    start = sum(float(tensor.double().sum()) for tensor in model.state_dict().values())
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter)
    model[1].num_batches_tracked += context.client
    model[1].bias.data = model[1].bias.data.clone()
    match faults.get(context.client):
        case "raises":
            raise RuntimeError
        case "weightless":
            return TrainResult(loss=start, examples=0)
        case "unmasks":
            model.mask.zero_()
        case float(value):
            model[1].weight.data[-1] = value
    return TrainResult(loss=start)


def both(monkeypatch, faults, mask=0.0, view=False, **settings):
    """The rejected clients, and those that took the shorter way."""
    model = nn.Sequential(nn.Linear(2001, 1051), nn.BatchNorm1d(1051))
    model.register_buffer("mask", torch.full((3,), mask))
    model.last_row = model[0].weight.detach()[-1] if view else None
    clients = {i: ClientData(range(i + 1)) for i in range(10)}
    settings |= {"model": model, "clients": clients, "rounds": 2, "config": {"faults": faults}}
    shortened, add_trained = set(), sums.Sum.add_trained

    def watched(self, update, *more):
        changed = add_trained(self, update, *more)
        shortened.add(update.client)
        return changed

    monkeypatch.setattr(sums.Sum, "add_trained", watched)
    short = small.federation(train, None, block_size=5, **settings).run()
    monkeypatch.setattr(validation, "_LARGE", math.inf)
    monkeypatch.setattr(sums.Sum, "add_trained", None)
    usual = small.federation(train, None, block_size=5, **settings).run()

    def facts(run):
        rejected = {(e.client, e.reason) for e in run.store.events(events.UpdateRejected)}
        starts = [(e.client, e.value) for e in run.store.events(events.MetricRecorded)]
        return run.weights_sha256, starts, rejected

    assert facts(short) == facts(usual)
    return {client for client, _ in facts(short)[2]}, shortened


@pytest.mark.parametrize("threads", [1, 3])
def test_the_bytes_and_the_verdicts_are_the_same(monkeypatch, threads):
    faults = {0: math.nan, 2: "raises", 3: 1e30, 6: 1e19, 8: "weightless"}
    rejected, shortened = both(monkeypatch, faults, threads=threads)
    assert rejected == {0, 3}
    assert shortened == {1, 4, 5, 7, 9}


def test_the_first_update_of_a_block_is_checked_as_it_is_summed(monkeypatch):
    faults = {0: math.inf, 1: 1e30, 2: 1e19, 5: math.nan}
    assert both(monkeypatch, faults) == ({0, 1, 5}, {2, 3, 4, 6, 7, 8, 9})


def test_a_model_is_loaded_anew_for_other_weights_and_after_a_tester(monkeypatch):
    def spoil(model, data):
        model.weight.data.zero_()
        return 0.0

    def shift(model, data):
        model.weight.data += model.weight.data.mean() + torch.rand(())

    model, clients = nn.Linear(2001, 1051), {i: ClientData([0], test=[0]) for i in range(4)}
    settings = {"executor": executors.Processes(1), "overlap": True}
    tasks = FLTask(shift), FLTask(shift, spoil)
    short = {Federation(t, model, clients, 5, **settings).run().weights_sha256 for t in tasks}
    monkeypatch.setattr(validation, "_LARGE", math.inf)
    usual = Federation(FLTask(shift), model, clients, 5, executor=executors.InProcess())
    assert short == {usual.run().weights_sha256}


def test_pieces_that_are_too_large_only_together_are_refused():
    squares = validation.checked_squares("w", piece := torch.tensor([1.5e19]), 0.0)
    with pytest.raises(errors.InvalidUpdate, match="too large to sum"):
        validation.checked_squares("w", piece, squares)


def test_modest_weights_far_from_huge_ones_are_still_rejected(monkeypatch):
    assert both(monkeypatch, {4: "unmasks"}, mask=-1e30) == ({4}, {0, 5})


def test_a_view_of_a_weight_does_not_bring_back_its_first_values(monkeypatch):
    assert both(monkeypatch, {}, view=True) == (set(), set(range(10)))
