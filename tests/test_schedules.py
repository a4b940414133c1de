"""The first three vectors are DI-engine's."""

import pytest
from torch import nn
from torch.utils.data import Dataset

from fedcore import TrainResult, errors, events, federate
from fedcore.checkpointing import KeepEvery
from fedcore.schedules import Plateau
from tests import small


@federate.trainer.pytorch
def report(model: nn.Module, data: Dataset, lr: float = 0) -> TrainResult:
    model[0].bias.data += 1
    return TrainResult(metrics={"lr": lr})


WAVY = [1, 2, 1.9, 2, 1.9, 2]


@pytest.mark.parametrize(
    ("settings", "start", "losses", "after_each"),
    [
        (
            {"factor": 0.5, "minimum": 0.2, "maximum": 1, "patience": 0, "cooldown": 1},
            1.0,
            [1] * 6,
            [1, 0.5, 0.5, 0.25, 0.25, 0.2],
        ),
        (
            {"add": 0.15, "direction": "highest", "minimum": -1, "maximum": 1, "patience": 0},
            0.8,
            [0.5] * 4,
            [0.8, 0.95, 1, 1],
        ),
        ({"add": -0.05, "patience": 1, "compare": "previous"}, 0.5, WAVY, [0.5] * 6),
        ({"add": -0.05, "patience": 1}, 0.5, WAVY, [0.5, 0.5, 0.45, 0.45, 0.4, 0.4]),
        ({"patience": 0}, 4, [1] * 5, [4, 2, 1, 1, 1]),
    ],
)
def test_plateau(settings, start, losses, after_each):
    schedule = Plateau("lr", **settings)
    result = small.scripted([*losses, 0], report, config={"lr": start}, schedules=schedule).run()
    assert list(result.store.series("lr", "train").values()) == pytest.approx([start, *after_each])


def test_plateau_adjusts_the_server_rate_and_the_cohort():
    both = [Plateau("server_lr", patience=0), Plateau("cohort", add=1, patience=0)]
    federation = small.scripted(
        [1] * 4, report, cohort=1, schedules=both, checkpointing=KeepEvery(1)
    )
    store = federation.run().store
    moved = [(store.load(r)["0.bias"] - small.net()[0].bias)[0].item() for r in (1, 2, 3, 4)]
    assert moved == pytest.approx([1, 2, 2.5, 2.75])
    assert [event.cohort for event in store.events(events.RoundStarted)] == [1, 1, 2, 2]
    changes = [(e.round, e.name, e.value) for e in store.events(events.SettingChanged)]
    assert changes == [(3, "cohort", 2), (3, "server_lr", 0.5), (4, "server_lr", 0.25)]


def test_an_unknown_setting_is_named():
    with pytest.raises(errors.InvalidInput, match="cannot adjust 'rate'"):
        small.federation(schedules=Plateau("rate")).run()
