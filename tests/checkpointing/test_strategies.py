"""The vectors are burn's."""

import math

import pytest

from fedcore import errors, events
from fedcore.checkpointing import ComposedCheckpointingStrategy, KeepBest, KeepEvery, KeepLastN
from tests import small


def actions(losses, strategy, **settings):
    """For each round, "S" for its save and "Dn" for each deletion, in the order they happened."""
    store = small.scripted(losses, checkpointing=strategy, **settings).run().store
    rounds = []
    for event in store.events(
        events.RoundCompleted, events.CheckpointSaved, events.CheckpointDeleted
    ):
        if isinstance(event, events.RoundCompleted):
            rounds.append([])
        else:
            rounds[-1].append(
                "S" if isinstance(event, events.CheckpointSaved) else f"D{event.round}"
            )
    return " / ".join(", ".join(each) for each in rounds)


built = ComposedCheckpointingStrategy.builder().add(KeepLastN(1)).add(KeepLastN(2)).build()


@pytest.mark.parametrize(
    ("strategy", "losses", "expected"),
    [
        (KeepLastN(2), [1, 1, 1], "S / S / S, D1"),
        (built, [1, 1, 1], "S / S / S, D1"),
        (KeepBest("loss"), [[1, 0.5], [0.5, 0.3], [1, 3]], "S / S, D1 / "),
        (KeepBest("loss", "highest"), [1, 2, 2], "S / S, D1 / "),
        (KeepBest("loss"), [None, 2, math.nan, None, 1], " / S /  /  / S, D2"),
        (KeepBest("loss") | KeepLastN(1), [1, 2, 3, 0], "S / S / S, D2 / S, D1, D3"),
        (KeepBest("loss") | KeepLastN(1), [math.nan] * 3, "S / S / S"),
        (KeepEvery(2) | KeepLastN(1), [1] * 4, "S / S, D1 / S / S, D3"),
    ],
)
def test_actions(strategy, losses, expected):
    assert actions(losses, strategy) == expected


@pytest.mark.parametrize("durable", [False, True])
def test_a_kept_round_loads_as_it_was(tmp_path, durable):
    keep = KeepEvery(2) | KeepLastN(1)
    store = (
        small.federation(rounds=5, checkpointing=keep, run_dir=tmp_path if durable else None)
        .run()
        .store
    )
    assert store.checkpoints() == [2, 4, 5]
    assert small.same(store.load(2), small.federation(rounds=2).run().weights)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 3 * durable
    with pytest.raises(errors.InvalidInput, match=r"kept are \[2, 4, 5\]"):
        store.load(3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeepLastN(0),
        lambda: KeepEvery(-1),
        lambda: KeepBest("accuracy"),
        lambda: KeepBest("loss", "best"),
        lambda: KeepBest("loss", split="valid"),
        lambda: ComposedCheckpointingStrategy.builder().build(),
    ],
)
def test_senseless_strategies_are_refused(make):
    with pytest.raises(errors.InvalidInput):
        make()
