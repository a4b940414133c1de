"""Several runs side by side. Those that differ in their seed alone are one row and one curve."""

import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

from fedcore_adapters.dashboard.aggregate import RunAggregate
from fedcore_adapters.dashboard.results import MetricKey, by_interest
from fedcore_adapters.dashboard.series import Series, mean_outline
from fedcore_adapters.dashboard.settings import FOLLOW_THE_SEED
from fedcore_adapters.dashboard.view import View, clipped, listed

_DRAWN = 10
"""The page has as many colours."""
_CHARTS = 6
_FIGURES = 2
_COLUMNS = 20
_UNFINISHED = ("loading", "running", "paused", "interrupted", "stopped", "failed")
_SWEEP_SUFFIX = re.compile(r"-seed\d+-[0-9a-f]{8}$")


class ComparedRun(NamedTuple):
    name: str
    id: str | None
    aggregate: RunAggregate
    values: dict[str, str]
    """Its settings, with what the host did to it."""

    @classmethod
    def of(cls, name: str, id: str | None, run: RunAggregate) -> "ComparedRun":
        done = [f"round {a.round}: {a.text}" for a in run.actions if a.changes_training]
        return cls(name, id, run, run.settings.values | {"commands": "; ".join(done) or "None"})


def compare(runs: Sequence[ComparedRun], view: View) -> dict[str, Any]:
    groups = {group[0].name: group for group in _grouped(runs)}
    drawn = ([key for key in groups if key in view.show] or list(groups))[:_DRAWN]
    newest = max((run.aggregate.completed for run in runs), default=0)
    last = min(view.last or newest, newest)
    first = min(view.first or min((run.aggregate.first_round for run in runs), default=1), last)
    # A fork shares its parent's past, which is drawn once.
    ids = {run.id for key in drawn for run in groups[key]}
    forks = {key: fork for key in drawn if (fork := groups[key][0].aggregate.fork)}
    branches = {key: fork.round for key, fork in forks.items() if fork.parent_id in ids}

    def chart(title: str, unit: str, pick: Callable[[RunAggregate], Series | None]) -> Any:
        lines = {}
        for key in drawn:
            if several := [series for run in groups[key] if (series := pick(run.aggregate))]:
                shared, _ = several[0].between(first, branches.get(key, -1))
                start = shared[-1] if shared else first
                lines[key] = mean_outline(several, start, last)
        return {"title": title, "unit": unit, "lines": lines}

    metrics, differing = _metrics(runs), list(_differing(runs, groups.values()))
    wanted = metrics[:_FIGURES] + [key for key in metrics[_FIGURES:] if view.draws(" ".join(key))]
    charts = [chart(" ".join(key), "number", partial(_series, key)) for key in wanted[:_CHARTS]]
    if any(run.aggregate.privacy for run in runs):
        charts.append(chart("Privacy spent", "number", lambda r: r.epsilon if r.privacy else None))
    charts.append(chart("Round time", "seconds", lambda run: run.seconds))
    charts.append(chart("Uploaded", "bytes", lambda run: run.uploaded))
    colours = drawn if len(groups) > _DRAWN else list(groups)
    rows = [
        {
            "key": key,
            "label": _label(group),
            "colour": colours.index(key) if key in drawn else None,
            "branch": branches.get(key),
            "settings": [_shown(group[0].values.get(each)) for each in differing[:_COLUMNS]],
            "figures": [_figure(group, metric, view.round) for metric in metrics[:_FIGURES]],
            "runs": list(map(_member, group)),
        }
        for key, group in groups.items()
    ]
    return {
        "first": first,
        "last": last,
        "newest": newest,
        "chosen": view.round,
        "differing": [clipped(key.partition("@")[0]) for key in differing],
        "metrics": [" ".join(metric) for metric in metrics[:_FIGURES]],
        "groups": rows,
        "charts": charts,
        "hidden": max(len(wanted) - _CHARTS, 0),
    }


def _grouped(runs: Sequence[ComparedRun]) -> list[list[ComparedRun]]:
    """Two runs with one seed are never averaged: something that the log lacks must differ."""
    groups: dict[object, list[ComparedRun]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for run in runs:
        key = run.aggregate.settings.identity or run.name, run.values["commands"]
        seen[key, run.values["seed"]] += 1
        groups[key, seen[key, run.values["seed"]]].append(run)
    return list(groups.values())


def _differing(runs: Sequence[ComparedRun], groups: Iterable[list[ComparedRun]]) -> Iterator[str]:
    """The keys on which runs disagree. Digests, which tell only that much, come last."""
    optional = {key for run in runs for key in run.aggregate.settings.optional}
    pairs = ((first.values, run.values) for first, *others in groups for run in others)
    by_seed = {key for a, b in pairs for key, _ in a.items() ^ b.items()} | {*FOLLOW_THE_SEED}
    examples = {key: value for run in runs for key, value in run.values.items() if key != "seed"}
    for key in sorted(examples, key=lambda key: examples[key].startswith("#")):
        found: dict[str, set[str | None]] = defaultdict(set)
        for run in runs:
            if key in run.values or key in optional:
                found[run.values["seed"] * (key in by_seed)].add(run.values.get(key))
        if any(len(values) > 1 for values in found.values()):
            yield key


def _metrics(runs: Sequence[ComparedRun]) -> list[MetricKey]:
    """A metric that one run alone has compares nothing, so it comes last."""
    measured: Iterator[Mapping[str, Mapping[str, Series]]] = (r.aggregate.metrics for r in runs)
    counts = Counter((split, name) for each in measured for name in each for split in each[name])
    return sorted(counts, key=lambda key: (counts[key] == 1, by_interest(key)))


def _series(metric: MetricKey, run: RunAggregate) -> Series | None:
    split, name = metric
    return run.metrics[name].get(split) if name in run.metrics else None


def _figure(
    group: Sequence[ComparedRun], metric: MetricKey, round: int
) -> tuple[float, float, int] | None:
    """The mean, deviation and number of the values in this round, or else of the last ones."""
    runs = [run.aggregate for run in group]
    if not round:  # A seed that is still on its way would drag the others' mean down.
        runs = [run for run in runs if run.state not in _UNFINISHED] or runs
    several = [series for run in runs if (series := _series(metric, run))]
    values = [v for s in several for v in (s.between(round, round)[1] if round else [s.last])]
    if not values:
        return None
    spread = statistics.stdev(values) if len(values) > 1 and all(map(isfinite, values)) else 0.0
    return sum(values) / len(values), spread, len(values)


def _member(run: ComparedRun) -> dict[str, Any]:
    own = run.aggregate
    return {
        "name": run.name,
        "seed": run.values["seed"],
        "state": clipped(own.state),
        "completed": own.completed,
        "warnings": len(own.warnings),
    }


def _label(group: Sequence[ComparedRun]) -> str:
    names = list({_SWEEP_SUFFIX.sub("", run.name): 0 for run in group})
    shared = os.path.commonprefix(names)  # noqa: RUF071
    return f"{shared}*" if len(names) > 1 and len(shared) > 2 else listed(names)


def _shown(value: str | None) -> str:
    if value in (None, "None"):
        return ""
    return value[:7] if re.fullmatch("#[0-9a-f]{16}", value) else clipped(value)
