"""Results as a table, the targets beside what was reached, and a plot."""

from collections.abc import Iterator
from pathlib import Path

from bench.speed.results import Figures, Results

SPEED_TARGETS = [
    # The workload, the runner, its rival, and how many times as fast it is to be.
    ("mlp", "fedcore", "plain", 1.6),
    ("mlp", "fedcore", "pfl", 1.3),
    ("mlp", "fedcore-fast", "pfl", 5.0),
    ("mlp", "fedcore-durable", "fedcore", 1 / 1.1),
    ("own", "fedcore-fast", "pfl", 3.0),
    ("text", "fedcore-fast", "pfl", 10.0),
    ("cnn", "fedcore-fast", "pfl", 1.5),
    ("linear", "fedcore-fast", "pfl", 10.0),
    ("noop", "fedcore-tuned", "pfl", 3.0),
    ("big", "fedcore", "pfl", 2.0),
]


def report(results: Results) -> str:
    """Markdown that also reads well in a terminal."""
    figures = _table(
        [
            *("Workload", "Runner", "Processes x threads", "ms a round", "Quartiles"),
            *("vs pfl", "vs plain", "MiB", "First round, s", "Accuracy"),
        ],
        list(_figures(results)),
    )
    targets = _table(["Workload", "Ratio", "Reached", "Target", ""], list(_targets(results)))
    skipped = [f"Skipped {name}. {why}" for name, why in results.skipped.items()]
    parts = [f"{results.hardware}; on {results.device}", figures, targets, *skipped]
    return "\n\n".join(filter(None, parts))


def _figures(results: Results) -> Iterator[list[str]]:
    for workload, runners in results.figures.items():
        plain = [figures for name, figures in runners.items() if name.startswith("plain")]
        best_plain = min(plain, key=lambda figures: figures.median, default=None)
        for name, figures in runners.items():
            accuracy = figures.repeats[0].accuracy
            yield [
                workload,
                name,
                f"{figures.processes} x {figures.threads}",
                _milliseconds(figures.median),
                " to ".join(map(_milliseconds, figures.quartiles)),
                _times(figures, runners.get("pfl")),
                _times(figures, best_plain),
                f"{figures.memory / 2**20:,.0f}" if figures.memory else "",
                f"{figures.first_round:.1f}",
                "" if accuracy is None else f"{accuracy:.2%}",
            ]


def _targets(results: Results) -> Iterator[list[str]]:
    for workload, name, rival, least in SPEED_TARGETS:
        runners = results.figures.get(workload, {})
        if name in runners and rival in runners:
            ratio = runners[rival].median / runners[name].median
            what, verdict = f"{name} to {rival}, speed", "met" if ratio >= least else "missed"
            yield [workload, what, f"{ratio:.2f}x", f"at least {least:.2f}x", verdict]
    memory = {name: figures.memory for name, figures in results.figures.get("big", {}).items()}
    if (ours := memory.get("fedcore")) and (theirs := memory.get("pfl")):
        what, verdict = "fedcore to pfl, memory", "met" if ours <= theirs else "missed"
        yield ["big", what, f"{ours / theirs:.2f}x", "at most 1.00x", verdict]


def _times(figures: Figures, rival: Figures | None) -> str:
    return "" if rival is None else f"{rival.median / figures.median:.2f}x"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows] if rows else []
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def plot(results: Results, path: Path) -> None:
    """Rounds a second, with whiskers at the quartiles: a panel for each workload."""
    from matplotlib.figure import Figure

    panels = {workload: runners for workload, runners in results.figures.items() if runners}
    heights = [len(runners) + 1 for runners in panels.values()]
    figure = Figure(figsize=(7, 0.8 + 0.33 * sum(heights)), layout="constrained")
    figure.suptitle(results.hardware, fontsize="small")
    figure.supxlabel("rounds a second")
    grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
    for row, (workload, runners) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[row])
        rates = [1 / figures.median for figures in runners.values()]
        whiskers = [
            [abs(1 / each.quartiles[side] - 1 / each.median) for each in runners.values()]
            for side in (1, 0)
        ]
        colors = ["tab:blue" if name.startswith("fedcore") else "silver" for name in runners]
        bars = axes.barh(list(runners), rates, xerr=whiskers, color=colors)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(workload, loc="left")
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.savefig(path, dpi=150)
