"""A run's newest values for Prometheus to scrape."""

import math
import re
from collections.abc import Iterator
from os import PathLike
from typing import TYPE_CHECKING

from fedcore.errors import InvalidInput
from fedcore.events import RunFinished, RunStarted
from fedcore_adapters.trackers.resumable_file import place
from fedcore_adapters.trackers.tracker import ELAPSED, TrackedRound, Tracker, require

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

_FAMILIES = {
    "running": ("gauge", "1 while the run is under way."),
    "round": ("gauge", "The last completed round."),
    "rounds_planned": ("gauge", "The rounds that the run was asked for."),
    "round_timestamp_seconds": ("gauge", "When the last round was completed."),
    "metric": ("gauge", "A metric's newest value."),
    "setting": ("gauge", "The value that a schedule gave a setting."),
    "privacy_epsilon": ("gauge", "The privacy loss so far."),
    "updates": ("counter", "Clients' turns, by what became of them."),
    "uploaded_bytes": ("counter", "Bytes of accepted updates."),
    "elapsed_seconds": ("counter", "Time spent on completed rounds."),
}
_PLAIN = {
    "privacy/epsilon": "privacy_epsilon",
    "run/uploaded_bytes": "uploaded_bytes",
    ELAPSED: "elapsed_seconds",
}

_Series = tuple[str, tuple[tuple[str, str], ...]]
"""A family and its labels."""


class Prometheus(Tracker):
    """A Prometheus collector of a run's newest values.

    It opens no port: the host serves its `registry`, or node_exporter reads a file. Its counters
    count from the run's first round, so after a restart they go on where they were.

    | Metric | Labels |
    | --- | --- |
    | `fedcore_metric` | `split`, `name` |
    | `fedcore_setting` | `name` |
    | `fedcore_updates_total` | `outcome`: `accepted`, `rejected` or `failed` |
    | `fedcore_uploaded_bytes_total`, `fedcore_elapsed_seconds_total` | |
    | `fedcore_running`, `fedcore_round`, `fedcore_rounds_planned`, `fedcore_privacy_epsilon` | |
    | `fedcore_round_timestamp_seconds`, to alert on a run that has stalled | |

    Args:
        registry: Where to register. The default is a new one, not the process's global one.
        textfile: A file to write anew after each round, for node_exporter's textfile collector.
        prefix: Begins every name, and tells apart two federations in one registry.
    """

    def __init__(
        self,
        registry: "CollectorRegistry | None" = None,
        *,
        textfile: str | PathLike[str] | None = None,
        prefix: str = "fedcore",
    ) -> None:
        require("The Prometheus tracker", "prometheus_client")
        from prometheus_client import CollectorRegistry

        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", prefix):
            raise InvalidInput(f"prefix {prefix!r} must be ASCII letters, digits and underscores.")
        super().__init__()
        self.registry = CollectorRegistry() if registry is None else registry
        self._textfile = None if textfile is None else place("textfile", textfile, folder=False)
        self._prefix = prefix
        self._values: dict[_Series, float] = {}
        try:
            self.registry.register(self)
        except ValueError:
            raise InvalidInput(
                f"The registry has {prefix}_* metrics already. Use the tracker that it has, "
                "or give this one another prefix=."
            ) from None

    def describe(self) -> Iterator["Metric"]:
        """The metric families without their values, for the registry."""
        from prometheus_client import Metric

        for family, (kind, meaning) in _FAMILIES.items():
            yield Metric(f"{self._prefix}_{family}", meaning, kind)

    def collect(self) -> Iterator["Metric"]:
        """The metric families that have values, for a scrape."""
        metrics = dict(zip(_FAMILIES, self.describe(), strict=True))
        for (family, labels), value in self._values.items():
            metric = metrics[family]
            name = metric.name + ("_total" if metric.type == "counter" else "")
            metric.add_sample(name, dict(labels), value)
        return (metric for metric in metrics.values() if metric.samples)

    def _begin(self, first: RunStarted) -> None:
        self._values = {}

    def _started(self, event: RunStarted) -> None:
        self._show({}, running=1, rounds_planned=event.rounds or math.inf, round=event.round)

    def _replanned(self, rounds: int | None) -> None:
        self._show({}, rounds_planned=rounds or math.inf)

    def _write(self, point: TrackedRound) -> None:
        labelled = {_series_of(name): value for name, value in point.values.items()}
        self._show(labelled, round=point.round, round_timestamp_seconds=point.time)

    def _finished(self, event: RunFinished) -> None:
        self._show({}, running=0)

    def _show(self, labelled: dict[_Series, float], **plain: float) -> None:
        from prometheus_client import write_to_textfile

        # A new dict, so that a scrape on another thread sees one whole round.
        self._values = self._values | labelled | {(k, ()): v for k, v in plain.items()}
        if self._textfile is not None:
            self._textfile.parent.mkdir(parents=True, exist_ok=True)
            write_to_textfile(str(self._textfile), self.registry)


def _series_of(name: str) -> _Series:
    group, _, rest = name.partition("/")
    if name in _PLAIN:
        return _PLAIN[name], ()
    if group == "run":
        return "updates", (("outcome", rest),)
    if group == "settings":
        return "setting", (("name", rest),)
    return "metric", (("split", group), ("name", rest))
