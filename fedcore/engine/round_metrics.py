"""Turning a round's outcomes into events, and its clients' metrics into the round's."""

from collections import defaultdict
from collections.abc import Mapping

from fedcore.clients import ClientId
from fedcore.engine.job_scheduler import EXCLUDED
from fedcore.events import (
    ClientFailed,
    MethodChosen,
    MetricRecorded,
    UpdateAccepted,
    UpdateRejected,
)
from fedcore.metrics import Merge, Metrics, Split, merge, merge_rule
from fedcore.ports.jobs import Outcome
from fedcore.stores.log import EventLog


class RoundMetrics:
    def __init__(self, round: int, log: EventLog, rules: Mapping[str, Merge]) -> None:
        self.accepted = 0
        self.failed: list[ClientId] = []
        self.first_error = ""
        self.round = round
        self._log = log
        self._rules = rules
        self._methods: set[str] = set()
        self._points: dict[tuple[Split, str], list[tuple[float, float]]] = defaultdict(list)
        self._own: dict[tuple[Split, str], float] = {}

    def trained(self, outcome: Outcome, staleness: int) -> None:
        client = outcome.client
        assert client is not None
        if outcome.method and outcome.method not in self._methods:
            self._methods.add(outcome.method)
            self._log.append(MethodChosen(outcome.method, client, round=self.round))
        if outcome.status == "done":
            self.accepted += 1
            examples = outcome.examples.get("train", 0)
            timing = (outcome.started, outcome.seconds, outcome.worker, staleness)
            self._log.append(
                UpdateAccepted(client, outcome.size, examples, *timing, round=self.round)
            )
            self.measured(outcome)
        elif outcome.status == "rejected":
            if outcome.problem != EXCLUDED:
                self.first_error = self.first_error or f"Client {client!r}: {outcome.problem}"
            self._log.append(UpdateRejected(client, outcome.problem, round=self.round))
        else:
            self.failed.append(client)
            self.first_error = self.first_error or f"Client {client!r}: {outcome.problem}"
            self.failure(outcome, "train")

    def failure(self, outcome: Outcome, split: Split) -> None:
        assert outcome.client is not None
        self._log.append(ClientFailed(outcome.client, outcome.problem, split, round=self.round))

    def measured(self, outcome: Outcome) -> None:
        for split, weight in outcome.examples.items():
            for name, value in outcome.metrics.get(split, {}).items():
                self.record(split, name, value, float(weight), outcome.client)

    def record(
        self,
        split: Split,
        name: str,
        value: float,
        weight: float = 1.0,
        client: ClientId | None = None,
    ) -> None:
        self._log.append(MetricRecorded(name, value, weight, split, client, round=self.round))
        if client is None:
            self._own[split, name] = value
        elif weight:
            self._points[split, name].append((value, weight))

    def merged(self) -> Metrics:
        """The round's metrics. Where the server has a value too, such as the central test's, the
        clients' merged value is named `clients/NAME`."""
        metrics: Metrics = {}
        for (split, name), value in self._own.items():
            metrics.setdefault(split, {})[name] = value
        for (split, name), points in self._points.items():
            shown = f"clients/{name}" if (split, name) in self._own else name
            rule = self._rules.get(name) or merge_rule("mean")
            metrics.setdefault(split, {})[shown] = merge(points, rule)
        return dict(
            sorted(metrics.items(), key=lambda item: ("train", "val", "test").index(item[0]))
        )
