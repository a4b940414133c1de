"""Suites for samplers and checkpointing strategies.

After a crash a policy is built anew and asked again. So each is asked twice, and so is a copy that
was never asked before, and the three answers must agree.
"""

import copy
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from fedcore.clients import ClientId, Roster
from fedcore.events import CheckpointDeleted, CheckpointSaved, MetricRecorded, RoundCompleted
from fedcore.metrics import Metrics
from fedcore.ports.policy import Checkpointing, Delete, Sampler, SampleRequest, Save
from fedcore.testing.assertions import require, require_same
from fedcore.testing.scripted import ScriptedStore

P = TypeVar("P")
A = TypeVar("A")

_HISTORIES: dict[str, Sequence[float | None]] = {
    "a falling metric": [8, 7, 6, 5, 4, 3, 2, 1],
    "a metric that rises, falls and ties": [3, 1, 4, 1, 5, 5, 2, 6, 0, 3, 6, 0],
    "a metric with gaps and NaN": [None, 2, math.nan, None, 1, math.inf, None, 3],
    "a metric that is always NaN": [math.nan] * 5,
    "no metrics": [None] * 5,
}


def check_checkpointing(
    policy: Checkpointing, *, metrics: Iterable[str] = ("loss", "accuracy")
) -> None:
    """Check a checkpointing policy on histories with gaps, ties and NaN.

    It may delete only rounds that are kept, and must give the same answer when it is asked again
    after a crash. In each history, every split has each of `metrics`.
    """
    names, unused = list(metrics), copy.deepcopy(policy)
    for story, values in _HISTORIES.items():
        store = ScriptedStore()
        for round, value in enumerate(values, 1):
            scores = {} if value is None else dict.fromkeys(names, float(value))
            merged: Metrics = {"train": scores, "val": scores, "test": scores}
            store.append(RoundCompleted(merged, round=round))
            _check_retention(policy, unused, round, store, f"In round {round} of {story}")


def _check_retention(
    policy: Checkpointing, unused: Checkpointing, round: int, store: ScriptedStore, where: str
) -> None:
    def ask(asked: Checkpointing) -> set[Save | Delete]:
        actions = asked.checkpointing(round, store)
        require(
            isinstance(actions, list) and all(isinstance(a, Save | Delete) for a in actions),
            f"{where}, the answer must be a list of Save() and Delete(round), not {actions!r}.",
        )
        return set(actions)

    actions = _steady(ask, policy, unused, where)
    doomed = {action.round for action in actions if isinstance(action, Delete)}
    require(
        doomed <= set(store.checkpoints()),
        f"{where}, it may delete only rounds in store.checkpoints(), not {sorted(doomed)}.",
    )
    if Save() in actions:
        store.append(CheckpointSaved(0, round=round))
    store.append(*(CheckpointDeleted(round=each) for each in sorted(doomed)))
    require(
        all(isinstance(action, Save) for action in ask(copy.deepcopy(unused))),
        f"{where}, it deletes more when it is asked again, as it is after a crash.",
    )


def check_sampler(sampler: Sampler, *, clients: Iterable[ClientId] | None = None) -> None:
    """Check a sampler, by drawing cohorts of several sizes.

    It must return known clients, each once, use no global generator and keep no hidden state. Pass
    `clients` if the sampler works only for certain names.
    """
    unused = copy.deepcopy(sampler)
    populations = [range(40), [f"site {n}" for n in range(7)], ["only"]]
    for roster in map(Roster, populations if clients is None else [list(clients)]):
        for size in sorted({1, (len(roster) + 1) // 2, len(roster)}):
            for draw in _draws(roster, size):
                _check_draw(sampler, unused, draw)


def _draws(roster: Roster, size: int) -> Iterator[SampleRequest]:
    store = ScriptedStore()
    for round in range(1, 5):
        yield SampleRequest(clients=roster, size=size, round=round, seed=7, store=store)
        for place, client in enumerate(roster[round % 2 :: 2]):
            loss = math.nan if place == 1 else (place * round) % 5
            store.append(MetricRecorded("loss", loss, client=client, round=round))
        store.append(RoundCompleted({"train": {"loss": 1 / round}}, round=round))


def _check_draw(sampler: Sampler, unused: Sampler, draw: SampleRequest) -> None:
    where = f"Drawing {draw.size} of {len(draw.clients)} clients in round {draw.round}"
    before = _global_generators()
    cohort = list(sampler.sample(draw))
    require(
        _global_generators() == before,
        f"{where}, it used a global generator. Seed a private one from draw.seed and draw.round.",
    )
    _steady(lambda asked: list(asked.sample(draw)), sampler, unused, where)
    known = set(draw.clients)
    strangers = [each for each in cohort if type(each) not in (str, int) or each not in known]
    require(not strangers, f"{where}, it must return items of draw.clients, not {strangers!r}.")
    require(len(set(cohort)) == len(cohort), f"{where}, it chose a client twice: {cohort!r}.")


def _steady(ask: Callable[[P], A], policy: P, unused: P, where: str) -> A:
    answer = ask(policy)
    promise = f"{where}, the answer must follow from the arguments alone"
    require_same(ask(policy), answer, f"{promise}, but a second call gave another.")
    require_same(ask(copy.deepcopy(unused)), answer, f"{promise}, but a new instance gave another.")
    return answer


def _global_generators() -> Any:
    return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()
