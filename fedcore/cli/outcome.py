"""How a run ended, for people and for `--json`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from fedcore import RunResult, events
from fedcore.cli.text import command, duration, figure, metrics_line
from fedcore.data import FederatedData
from fedcore.data.wording import counted
from fedcore.harness.history import AT_CLIENTS, Best, best_checkpoint, latest_metrics
from fedcore.metrics import Metrics
from fedcore.ports.store import EventStore
from fedcore.stores.paging import paged

_MOST_SITES = 20


class Spent(Struct, frozen=True):
    epsilon: float
    delta: float

    @classmethod
    def of(cls, store: EventStore) -> "Spent | None":
        event = store.last(events.PrivacySpent)
        return None if event is None else cls(event.epsilon, event.delta)

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:.4g} at delta {self.delta:g}"


class Warned(Struct, frozen=True):
    code: str
    message: str
    round: int

    @classmethod
    def among(cls, raised: Iterable[events.WarningRaised]) -> list["Warned"]:
        return [cls(each.code, each.message, each.round) for each in raised]


class SiteResult(Struct, frozen=True):
    """A site's newest test of the global model, on its own rows."""

    round: int
    rows: int
    metrics: dict[str, float]

    @classmethod
    def by_site(cls, store: EventStore) -> dict[str, "SiteResult"]:
        found: dict[str, SiteResult] = {}
        for point in paged(store, events.MetricRecorded):
            if point.split == "test" and point.client is not None:
                name = str(point.client)
                if name not in found or found[name].round != point.round:
                    found[name] = cls(point.round, int(point.weight), {})
                found[name].metrics[point.name] = point.value
        return dict(sorted(found.items()))


class RunOutcome(Struct, frozen=True, kw_only=True):
    rounds: int
    reason: str
    clients: int
    examples: int
    metrics: Mapping[str, float | None]
    splits: Metrics
    sites: dict[str, SiteResult]
    """Empty in a simulation."""
    weights_sha256: str
    seconds: float
    run_dir: str
    best: Best | None
    privacy: Spent | None
    trace: str | None
    notes: tuple[str, ...]
    warnings: list[Warned]

    @classmethod
    def of(
        cls,
        result: RunResult,
        run_dir: Path,
        data: FederatedData,
        *,
        clients: int,
        served: bool,
        trace: Path | None,
    ) -> "RunOutcome":
        with result.store as store:
            splits, last = latest_metrics(store), store.last(events.RoundCompleted)
            headline = splits.get("test") or splits.get("train", {})
            if served:
                own = (name for name in headline if name.startswith(AT_CLIENTS))
                headline = headline | {n.removeprefix(AT_CLIENTS): headline[n] for n in own}
            return cls(
                rounds=result.rounds,
                reason=result.reason,
                clients=clients,
                examples=data.examples,
                metrics={"loss": None, "accuracy": None, **headline},
                splits=splits,
                sites=SiteResult.by_site(store) if served else {},
                weights_sha256=result.weights_sha256,
                seconds=last.elapsed if last else 0.0,
                run_dir=str(run_dir),
                best=best_checkpoint(store, run_dir),
                privacy=Spent.of(store),
                trace=None if trace is None else str(trace),
                notes=data.notes,
                warnings=Warned.among(result.warnings),
            )

    def lines(self) -> Iterator[str]:
        reason = "" if self.reason == "completed" else f" ({self.reason})"
        took = f"{counted(self.rounds, 'round')} in {duration(self.seconds)}"
        yield f"Finished {took}{reason}: {metrics_line(self.splits) or 'no metrics were reported'}"
        for name, site in list(self.sites.items())[:_MOST_SITES]:
            when = "" if site.round == self.rounds else f", in round {site.round}"
            results = metrics_line({"test": site.metrics})
            yield f"  {name}: {results} ({counted(site.rows, 'row')}{when})"
        if (more := len(self.sites) - _MOST_SITES) > 0:
            yield f"  and {more:,} more sites, which --json lists"
        if codes := dict.fromkeys(each.code for each in self.warnings):
            yield f"With {counted(len(self.warnings), 'warning')}: {', '.join(codes)}"
        if self.privacy:
            yield f"Privacy spent: {self.privacy}"
        if self.best:
            yield f"Best checkpoint: {best_line(self.best)}"
        if self.trace:
            yield f"Trace for Perfetto: {self.trace}"
        yield f"Look closer:  {command('show', self.run_dir)}"
        choice = ["--round", "best"] if self.best else []
        yield f"Export it:    {command('export', self.run_dir, *choice)}"


def best_line(best: Best) -> str:
    return f"{best.path} (round {best.round}, {best.metric} {figure(best.value)})"
