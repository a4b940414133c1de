"""What the page shows of one run. Its size does not grow with rounds, clients or metrics."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import structs

from fedcore.cli.plugins import best_checkpoint
from fedcore_adapters.dashboard.aggregate import RunAggregate
from fedcore_adapters.dashboard.incidents import explained
from fedcore_adapters.dashboard.results import by_interest, client_results, study_file, study_table
from fedcore_adapters.dashboard.series import Series
from fedcore_adapters.dashboard.timeline import timeline
from fedcore_adapters.dashboard.view import ROWS, View, clipped, in_natural_order

_LEADING = 2
"""So many metrics are drawn first, whatever the filter."""
_CHARTS = 12
_CHECKPOINTS = 8
_SETTINGS = 200


def summarize(run: RunAggregate, view: View) -> dict[str, Any]:
    assert run.started is not None
    newest, values = run.newest_round, run.settings.values
    last = min(view.last or newest, newest)
    first, chosen = min(view.first or run.first_round, last), min(view.round, newest)
    keys = sorted(((s, name) for name in run.metrics for s in run.metrics[name]), key=by_interest)
    names = list(dict.fromkeys(name for _, name in keys))
    others = list(filter(view.draws, names[_LEADING:]))
    # The newest incidents may be of a round that has not begun, such as a recovery's.
    scope = (chosen, chosen) if chosen else (view.first, view.last or 2**63)
    table, error = study_file(run), run.finished and run.finished.error
    settings = islice((values | run.started.context).items(), _SETTINGS)
    return {
        "first": first,
        "last": last,
        "chosen": chosen,
        "newest": newest,
        "completed": run.completed,
        "rounds": run.planned,
        "elapsed": sum(run.seconds.values),
        "population": run.population,
        "seed": run.started.seed,
        "strategy": values["strategy"],
        "model": {
            "name": clipped(values.get("model", values.get("model's class", ""))),
            "layers": clipped(values.get("layers", ""), 500),
            "parameters": values["parameters"] + " trainable" * bool(run.started.layout.frozen),
        },
        "rate": _learning_rate(run),
        "job": values.get("StudyQuestions.job"),
        "study": table and study_table(table),
        "error": error and explained(error),
        "total": run.total,
        "headline": _headline(run, *keys[0]) if keys else None,
        "privacy": run.privacy and {"epsilon": run.privacy.epsilon, "delta": run.privacy.delta},
        "charts": list(_charts(run, names[:_LEADING], others[:_CHARTS], first, last)),
        "hidden": max(len(others) - _CHARTS, 0),
        "timeline": timeline(run, chosen or last, view),
        "incidents": run.incidents.between(*scope, run.store),
        "clients": _clients(run, view),
        "results": client_results(run, chosen or last, view),
        **_checkpoints(run),
        "warnings": {
            "rows": [(w.round, w.code, clipped(w.message, 2000)) for w in run.warnings[:ROWS]],
            "of": len(run.warnings),
        },
        "commands": {"rows": [each[:2] for each in run.actions[-ROWS:]], "of": len(run.actions)},
        "settings": [(clipped(key), clipped(value, 500)) for key, value in settings],
    }


def _headline(run: RunAggregate, split: str, name: str) -> dict[str, Any]:
    series = run.metrics[name][split]
    return {"name": f"{split.title()} {name}", "value": series.last, "round": series.rounds[-1]}


def _learning_rate(run: RunAggregate) -> dict[str, float | None]:
    def newest(name: str | None) -> float | None:
        series = run.courses.series.get(name or "")
        return series.last if series else run.settings.number(name or "")

    name = run.settings.rate_name(run.courses.series)
    given = run.settings.number(name or "")
    return {"now": newest(name), "given": given, "server": newest("server_lr")}


def _charts(
    run: RunAggregate, leading: list[str], others: list[str], first: int, last: int
) -> Iterator[dict[str, Any]]:
    def chart(title: str, unit: str, lines: Mapping[str, Series]) -> dict[str, Any]:
        drawn = {label: series.outline(first, last) for label, series in sorted(lines.items())}
        return {"title": title, "unit": unit, "lines": drawn}

    for name in leading:
        yield chart(name, "number", run.metrics[name])
    if run.privacy:
        yield chart("Privacy spent", "number", {"ε": run.epsilon})
    for name, series in islice(run.courses.series.items(), _CHARTS):
        title = f"{name}, as set" if name in run.metrics else name
        yield chart(clipped(title), "number", {"setting": series})
    yield chart("Round time", "seconds", {"round": run.seconds})
    if any(run.left_out.values):
        yield chart("Updates left out", "count", {"clients": run.left_out})
    yield chart("Uploaded", "bytes", {"total": run.uploaded})
    for name in others:
        yield chart(name, "number", run.metrics[name])


def _clients(run: RunAggregate, view: View) -> dict[str, Any]:
    wanted = list(filter(view.lists, run.clients))
    shown = heapq.nlargest(ROWS, wanted, key=lambda client: run.clients[client].concern())
    # Mean times only decide who is listed. As an order, they would shuffle the rows of a live run.
    shown.sort(key=lambda client: in_natural_order(str(client)))
    shown.sort(key=lambda client: run.clients[client].concern()[:-1], reverse=True)
    rows = [{"name": clipped(each), **structs.asdict(run.clients[each])} for each in shown]
    return {"rows": rows, "of": len(wanted)}


def _checkpoints(run: RunAggregate) -> dict[str, Any]:
    """The newest, and the best however old it is."""
    best = best_checkpoint(run.store, Path())
    shown = {*heapq.nlargest(_CHECKPOINTS, run.checkpoints), *([best.round] if best else [])}
    saved = (run.checkpoints[r] for r in sorted(shown & run.checkpoints.keys(), reverse=True))
    rows = [{"round": each.round, "bytes": each.bytes, "path": each.path} for each in saved]
    return {"best": best, "checkpoints": {"rows": rows, "of": len(run.checkpoints)}}
