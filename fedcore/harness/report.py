"""A sweep's results, as JSON and as a Markdown table."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from fedcore.harness.arguments import located
from fedcore.harness.experiment import Experiment
from fedcore.harness.history import Measure, RoundSummary
from fedcore.metrics import direction_of

FORMAT = 1


class Trial(Struct, frozen=True, kw_only=True):
    """One run of a sweep."""

    strategy: str
    setting: str
    seed: int
    run_dir: str
    """Relative to the report."""
    reason: str
    error: str | None = None
    figures: dict[str, float | None] = {}
    history: list[RoundSummary] = []


class Spread(Struct, frozen=True):
    mean: float
    std: float
    """The sample standard deviation; 0 for one value."""
    count: int


class ReportRow(Struct, frozen=True, kw_only=True):
    """One strategy and setting, over its seeds."""

    strategy: str
    setting: str
    seeds: int
    failed: int
    figures: dict[str, Spread]


class Report(Struct, frozen=True, kw_only=True):
    """The results of a sweep, as `bench` returns them and `results.json` holds them."""

    format: int = FORMAT
    """The version of `results.json`."""
    name: str
    """The experiment's name."""
    experiment: dict[str, Any]
    """The experiment's settings, without secrets."""
    measure: Measure
    """The metric that is compared: its `name`, `direction` and `split`."""
    target: float | None
    """The sweep's target for that metric, if it has one."""
    rows: list[ReportRow]
    """One row for each `strategy` and `setting`, with its numbers of `seeds` and of `failed` runs.

    Its `figures` give each figure of the runs as a `mean`, a sample `std`, and the `count` of seeds
    that have it.
    """
    runs: list[Trial]
    """Each run's `strategy`, `setting`, `seed`, `run_dir`, `reason`, `error` and `history` by
    round.

    Its `figures` are the metric's `final` and `best` values, and the costs `rounds`, `seconds`,
    `bytes` (of accepted updates) and `simulated_time`. With a target, each cost is also given up to
    there, as in `rounds_to_target`. A value that the run never had is None.
    """

    @classmethod
    def of(cls, experiment: Experiment, trials: Sequence[Trial]) -> "Report":
        """Sum up the runs of a sweep."""
        measure, target = _measure(experiment, trials), experiment.sweep.target
        runs = [structs.replace(t, figures=_figures(t.history, measure, target)) for t in trials]
        return cls(
            name=experiment.name,
            experiment={key: v for key, v in experiment.public().items() if key != "folder"},
            measure=measure,
            target=target,
            rows=[_row(group) for group in grouped(runs)],
            runs=runs,
        )

    def markdown(self) -> str:
        """Give the rows as a Markdown table of means and standard deviations.

        `(2 of 3)` marks a figure that only some of the seeds have.
        """
        shown = [key for key in _COLUMNS if any(key in row.figures for row in self.rows)]
        if self.target is not None and "rounds_to_target" not in shown:
            shown.append("rounds_to_target")
        settings = any(row.setting for row in self.rows)
        titles = [_COLUMNS[key][0].format(metric=self.measure, target=self.target) for key in shown]
        lines = [["Strategy", *["Setting"] * settings, "Seeds", *titles]]
        for row in self.rows:
            seeds = f"{row.seeds} ({row.failed} failed)" if row.failed else str(row.seeds)
            figures = (_cell(row, key) for key in shown)
            lines.append([row.strategy, *[row.setting] * settings, seeds, *figures])
        lines = [[_escaped(cell) for cell in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)

    def write(self, folder: Path) -> None:
        """Write `results.json` and `results.md` into a folder."""
        legend = "Mean ± sample standard deviation over seeds."
        page = f"# {_escaped(self.name or 'Results')}\n\n{self.markdown()}\n{legend}\n"
        files = {"results.json": msgspec.json.encode(self), "results.md": page.encode()}
        for name, content in files.items():
            partial = folder / f".{name}.partial"
            partial.write_bytes(content)
            partial.replace(folder / name)


def grouped(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The runs that differ in their seed alone."""
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.strategy, trial.setting), []).append(trial)
    return list(groups.values())


_COLUMNS = {
    # figure: its title, its unit and its format
    "final": ("Final {metric}", 1, ".4f"),
    "best": ("Best", 1, ".4f"),
    "rounds_to_target": ("Rounds to {target:g}", 1, ".1f"),
    "simulated_time_to_target": ("Simulated time to {target:g}", 1, ".1f"),
    "seconds": ("Seconds", 1, ".1f"),
    "bytes": ("MB sent", 1e6, ".2f"),
}


def _measure(experiment: Experiment, trials: Sequence[Trial]) -> Measure:
    sweep = experiment.sweep
    last = (trial.history[-1].metrics for trial in trials if trial.history)
    name = sweep.metric or Measure.usual(next(last, {}), sweep.split).name
    with located("sweep"):
        direction = direction_of(name, sweep.direction or {"accuracy": "highest"}.get(name))
    return Measure(name, direction, sweep.split)


def _figures(
    points: Sequence[RoundSummary], measure: Measure, target: float | None
) -> dict[str, float | None]:
    def costs(point: RoundSummary | None) -> dict[str, float | None]:
        names = {"rounds": "round", **{n: n for n in ("seconds", "bytes", "simulated_time")}}
        return {figure: getattr(point, field, None) for figure, field in names.items()}

    measured = [p for p in points if measure.name in p.metrics.get(measure.split, {})]
    values = [(value, p) for p in measured if (value := measure.of(p)) is not None]
    figures = {
        "final": measure.of(measured[-1]) if measured else None,
        "best": max((value for value, _ in values), key=measure.score, default=None),
        **costs(points[-1] if points else None),
    }
    if target is not None:
        reached = (p for value, p in values if measure.score(value) >= measure.score(target))
        figures |= {f"{name}_to_target": v for name, v in costs(next(reached, None)).items()}
    return figures


def _row(trials: Sequence[Trial]) -> ReportRow:
    figures = {}
    for key in trials[0].figures:
        if values := [value for trial in trials if (value := trial.figures[key]) is not None]:
            std = statistics.stdev(values) if len(values) > 1 else 0.0
            figures[key] = Spread(statistics.fmean(values), std, len(values))
    return ReportRow(
        strategy=trials[0].strategy,
        setting=trials[0].setting,
        seeds=len(trials),
        failed=sum(trial.reason == "failed" for trial in trials),
        figures=figures,
    )


def _cell(row: ReportRow, key: str) -> str:
    if (spread := row.figures.get(key)) is None:
        return "never" if key == "rounds_to_target" else "-"
    _, unit, form = _COLUMNS[key]
    form = form if abs(spread.mean / unit) < 1e9 else ".2e"
    text = format(spread.mean / unit, form)
    if spread.count > 1:
        text += f" ± {spread.std / unit:{form}}"
    # A mean over the seeds that got there would otherwise flatter the row.
    return text if spread.count == row.seeds else f"{text} ({spread.count} of {row.seeds})"


def _escaped(text: str) -> str:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(text.split()))
    return re.sub(r"([\\|`*<\[$]|(?<!\w)_)", r"\\\1", text)
