"""Warnings from a run's outcomes: failed clients, rounds that change nothing, missing metrics."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from fedcore.clients import ClientId
from fedcore.engine.job_scheduler import BY_DESIGN, EXCLUDED, REMOVED, SURPLUS
from fedcore.engine.warning_channel import WarningChannel
from fedcore.events import RoundCompleted, UpdateAccepted
from fedcore.metrics import Metrics
from fedcore.ports.jobs import Notice, Outcome
from fedcore.ports.store import EventStore
from fedcore.settings.checks import did_you_mean
from fedcore.stores.paging import paged
from fedcore.work.failures import error_cause

_PATIENCE = 3
"""Rounds without any change before that is reported, since a rate may warm up from zero."""
_MOST_CLIENTS = 10_000
"""Beyond so many, single clients are not followed, so that memory does not grow with them."""
_ZERO = (
    "A trainer must change the model that it is given: call optimizer.step(), build the optimizer "
    "inside the trainer from model.parameters(), and do not train a copy."
)


def followed_metrics(policies: Iterable[Any]) -> Iterator[tuple[str, str, str]]:
    """The class, the split and the metric of each policy that declares one."""
    for policy in policies:
        yield from followed_metrics(getattr(policy, "children", ()))
        split, name = getattr(policy, "split", None), getattr(policy, "metric", None)
        name = getattr(policy, "name", None) if name is None else name
        if isinstance(split, str) and isinstance(name, str):
            yield type(policy).__name__, split, name


class RunHealth:
    def __init__(
        self,
        channel: WarningChannel,
        store: EventStore,
        followed: Iterable[tuple[str, str, str]],
        merged: Iterable[str],
    ) -> None:
        """`followed` are the policies' metrics, and `merged` those that `merge=` names."""
        self.channel = channel
        self._store = store
        self._awaited = list(followed)
        self._unmerged = set(merged)
        self._seen: dict[str, set[str]] = {}
        self._rounds = self._kept = self._updates = 0
        self._learns = False
        self._counted: set[ClientId] = set()
        self._never: dict[ClientId, str] = {}

    def warn(self, code: str, message: str, subject: str = "") -> None:
        self.channel.warn(Notice(code, message, subject))

    def trained(self, outcome: Outcome) -> None:
        client, why = outcome.client, None
        assert client is not None
        if outcome.status != "done":
            broken = outcome.status == "failed" and not outcome.absent
            why = "its turns failed" if broken else outcome.problem
        elif not outcome.examples.get("train"):
            why = "it has no rows"
        else:
            self._updates += 1
            self._learns |= not outcome.unchanged
            why = "its trainer changed no parameter" if outcome.unchanged else None
        if len(self._counted) + len(self._never) < _MOST_CLIENTS:
            if why is None:
                self._counted.add(client)
                self._never.pop(client, None)
            elif client not in self._counted and why not in (SURPLUS, REMOVED, EXCLUDED):
                self._never[client] = why
        self.heard(outcome)

    def heard(self, outcome: Outcome) -> None:
        """Warn of any trouble in an outcome of training, of a test or of a stage's message."""
        for notice in outcome.notices:
            self.channel.warn(notice)
        if outcome.absent:
            self.warn(
                "client-failed",
                f"Round {self.channel.round} went on without client {outcome.client!r}: "
                f"{outcome.problem[:500].rstrip('.')}. ClientFailed marks each such turn.",
                _subject(outcome.problem),
            )
        elif outcome.status == "failed":
            # The first line has the user's own file and line, if the traceback has any.
            first, cause = outcome.problem.partition("\n")[0], error_cause(outcome.problem)
            self.warn(
                "client-failed",
                f"Client {outcome.client!r} failed in round {self.channel.round}, and that turn is "
                f"lost: {(cause if first.startswith('Traceback') else first)[:500]}. Mend the "
                "cause; the ClientFailed events have each traceback.",
                _subject(cause.partition(":")[0]),
            )
        elif outcome.status == "rejected" and outcome.problem not in BY_DESIGN:
            fix = "Lower the learning rate, and check the data for NaN"
            self.warn(
                "update-rejected",
                f"The update of client {outcome.client!r} was left out of round "
                f"{self.channel.round}: {outcome.problem[:500]}. "
                f"{fix if ' values ' in outcome.problem else 'Mend the trainer or that client'}; "
                "the UpdateRejected events list each one.",
                _subject(outcome.problem),
            )
        for split, values in outcome.metrics.items():
            if outcome.client is not None:
                self._unmerged -= values.keys()
            for name, value in values.items():
                if not math.isfinite(value) and outcome.examples.get(split):  # type: ignore[call-overload]
                    who = (
                        "The central test"
                        if outcome.client is None
                        else f"Client {outcome.client!r}"
                    )
                    self.warn(
                        "metric-not-finite",
                        f"{who} gave a {split} {name} of {value} in round {self.channel.round}, "
                        "which no mean or policy takes into account. Check for a diverged model, "
                        "or a split that lacks a class.",
                        f"{split} {name}",
                    )

    def completed(self, done: RoundCompleted, *, asked: int, tested: bool) -> None:
        self._rounds += 1
        self._kept += done.skipped is None
        if done.skipped is not None and asked:
            self.warn(
                "round-skipped",
                f"Round {done.round} kept the old model: {done.skipped.rstrip('.')}. Mend what "
                "cost it its updates; RoundCompleted.skipped marks each such round.",
                _subject(done.skipped),
            )
        if self._rounds >= _PATIENCE:
            self._check_learning()
        self.measured(done.metrics)
        for policy, split, name in self._awaited if tested else ():
            # A metric may come late, so this early only what looks like a slip is reported.
            if split not in self._seen or did_you_mean(name, self._seen[split] - {name}):
                self._report_missing(policy, split, name)

    def measured(self, metrics: Metrics) -> None:
        if self._awaited or self._unmerged:
            for split, values in metrics.items():
                self._seen.setdefault(split, set()).update(values)
            self._awaited = [
                (policy, split, name)
                for policy, split, name in self._awaited
                if math.isnan(metrics.get(split, {}).get(name, math.nan))
            ]

    def ended(self) -> None:
        """The run has come to its end, and was not merely stopped."""
        if not self._rounds:
            return
        self._check_learning()
        logged = paged(self._store, RoundCompleted)  # Earlier starts' rounds count too.
        if not self._kept and all(done.skipped is not None for done in logged):
            self.warn(
                "no-progress",
                "No round changed the model, so the result is the model that was handed in. The "
                "other warnings, and RoundCompleted.skipped, say why.",
            )
        if self._never and self._learns:
            self._report_clients()
        for policy, split, name in self._awaited:
            self._report_missing(policy, split, name)
        for name in sorted(self._unmerged):
            known = set().union(*self._seen.values()) - {name}
            fix = did_you_mean(name, known) or " Report it, or remove its rule."
            self.warn("metric-missing", f"merge= names {name!r}, which no client had.{fix}", name)

    def _check_learning(self) -> None:
        if self._updates and not self._learns:
            self.warn("zero-update", f"Every update so far is exactly zero. {_ZERO}")

    def _report_clients(self) -> None:
        """Warn of clients that never counted, neither in this start of the run nor an earlier
        one."""
        before = self.channel.round - self._rounds
        for each in takewhile(lambda e: e.round <= before, paged(self._store, UpdateAccepted)):
            if each.examples:
                self._never.pop(each.client, None)
        if self._never:
            shown = "; ".join(f"{c!r} ({why[:100]})" for c, why in list(self._never.items())[:5])
            more = f", and {len(self._never) - 5} more" if len(self._never) > 5 else ""
            self.warn(
                "client-never-counted",
                f"The model has learnt nothing from these clients: {shown}{more}. Mend the cause, "
                "or leave them out.",
            )

    def _report_missing(self, policy: str, split: str, name: str) -> None:
        if self._store.find_round(name, "lowest", split) is not None:  # type: ignore[arg-type]
            return
        elsewhere = [other for other in ("test", "val") if name in self._seen.get(other, ())]
        fix = did_you_mean(name, self._seen.get(split, set()) - {name})
        if not fix and elsewhere and split not in elsewhere:
            fix = f" Pass split={elsewhere[0]!r}."
        self.warn(
            "metric-missing",
            f"{policy} follows the {split} metric {name!r}, which no round has had, so it does "
            f"nothing.{fix or ' Report that metric, or name another.'}",
            f"{split} {name}",
        )


def _subject(problem: str) -> str:
    """The problem without its names and numbers, so that its repeats give one warning."""
    return re.sub(r"'[^']*'|[\d.,]+", "", problem)[:40]
