"""A run's log, read in order to run its rounds again: who counted in each, and what came of it."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from fedcore.clients import ClientId
from fedcore.events import (
    ClientFailed,
    RoundCompleted,
    RoundStarted,
    RunConfigured,
    RunStarted,
    UpdateAccepted,
)
from fedcore.ports.plan import ENDLESS, ArrivalScheduler, Plan
from fedcore.stores import Store
from fedcore.stores.paging import paged
from fedcore.stores.saved_states import Snapshot
from fedcore.weights import Weights, weights_digest

_ROUNDING = 1e-4
_ROUNDED = (
    "What release 0.1.0 kept of round {} differs by rounding alone, as it would on other hardware."
)
_OTHERWISE = (
    "The code, the data, the settings or the machine is not that of then, or the trainer is not "
    "deterministic."
)


class RoundRecord(Struct, frozen=True, kw_only=True):
    accepted: dict[ClientId, int]
    """Those that counted, in the order of the sum, each with its staleness."""
    starts: Sequence[ClientId]
    """In real time, those that set out in this round and counted in it or later."""
    untested: frozenset[ClientId]
    retired: tuple[ClientId, ...]
    raced: bool
    rounds: int
    done: RoundCompleted

    @property
    def tested(self) -> bool:
        return bool({"val", "test"} & self.done.metrics.keys())


class Recording:
    """Leads a run through the logged rounds up to `last`, and ends it at the first that differs."""

    def __init__(self, store: Store, plan: Plan, last: int) -> None:
        self.last = last
        self.first_difference: int | None = None
        self.cause = ""
        self.checked = 0
        """How many rounds could be compared."""
        self.snapshot: Snapshot | None = None
        """The state after the last round that was run."""
        self.cancelled = threading.Event()
        self._store = store
        self._raced = plan.real_time
        self._starts: dict[int, list[ClientId]] = defaultdict(list)
        self._spanned: set[int] = set()
        self._runs = store.events(RunStarted)
        self._lengths = [e for e in store.events(RunConfigured) if "rounds" in e.settings]
        if isinstance(plan.strategy.pacing, ArrivalScheduler):
            for update in paged(store, UpdateAccepted):
                if update.round <= last:
                    self._starts[first := update.round - update.staleness].append(update.client)
                    self._spanned.update(range(first, update.round))

    def can_start_after(self, round: int) -> bool:
        """False if a turn that counted later was under way then, since that needs older weights."""
        return round not in self._spanned

    def is_over(self, completed: int) -> bool:
        return (
            completed >= self.last or self.first_difference is not None or self.cancelled.is_set()
        )

    def round(self, number: int) -> RoundRecord:
        store = self._store
        (started,) = store.events(RoundStarted, round=number)
        (done,) = store.events(RoundCompleted, round=number)
        failed = store.events(ClientFailed, round=number)
        return RoundRecord(
            accepted={e.client: e.staleness for e in store.events(UpdateAccepted, round=number)},
            starts=self._starts.get(number, ()),
            untested=frozenset(each.client for each in failed if each.split != "train"),
            retired=started.retired,
            raced=started.racing if done.digest else self._raced,
            rounds=self._rounds_in(started) or ENDLESS,
            done=done,
        )

    def compare(
        self, record: RoundRecord, done: RoundCompleted, snapshot: Snapshot, error: str
    ) -> None:
        """Compare a replayed round with the log.

        Release 0.1.0 logged no digests, so its kept weights and its losses are compared instead.
        They may differ by rounding, as they would on other hardware.
        """
        self.snapshot, logged = snapshot, record.done
        kept = None if logged.digest else self._store.kept_weights(done.round)
        losses = [
            (values["loss"], done.metrics[split]["loss"])
            for split, values in logged.metrics.items()
            if math.isfinite(values.get("loss", math.nan)) and "loss" in done.metrics.get(split, ())
        ]
        self.checked += bool(logged.digest or kept or losses)
        if logged.digest:
            same = logged.digest == done.digest
        elif kept is None:
            same = all(math.isclose(*pair, rel_tol=_ROUNDING / 10) for pair in losses)
        elif not (same := weights_digest(kept) == done.digest) and _close(kept, snapshot.weights):
            same, self.cause = True, _ROUNDED.format(done.round)
        if not same:
            self.first_difference = done.round
            self.cause = error or f"{_OTHERWISE} {self.cause}".strip()

    def _rounds_in(self, round: RoundStarted) -> int | None:
        """What the round's trainers were told of the run's length."""
        start = [each for each in self._runs if each.seq < round.seq][-1]
        rounds = start.rounds
        for each in self._lengths:
            unknown_at_start = each.seq > start.seq or each.first_round > start.round + 1
            if unknown_at_start and each.first_round <= round.round:
                rounds = each.settings["rounds"]
        return rounds


def _close(kept: Weights, now: Weights) -> bool:
    def near(old: Tensor, new: Tensor) -> bool:
        if not old.is_floating_point() or old.shape != new.shape:
            return torch.equal(old, new)
        return torch.allclose(old.double(), new.double(), rtol=_ROUNDING, atol=_ROUNDING / 10)

    return kept.keys() == now.keys() and all(near(kept[name], now[name]) for name in kept)
