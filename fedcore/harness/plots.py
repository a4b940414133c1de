"""Pictures of a sweep. They are drawn without pyplot, so they need no screen and set no state."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedcore.data import FederatedData
from fedcore.errors import MissingExtra
from fedcore.harness.history import Measure, RoundSummary
from fedcore.harness.report import Report, Trial, grouped

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise MissingExtra.of("Drawing plots (which --no-plots leaves out)", "plots") from error

Cost = Callable[[RoundSummary], float | None]
Floats = NDArray[np.float64]

_COSTS: dict[str, tuple[str, Cost]] = {
    "rounds": ("Round", lambda point: point.round),
    "time": ("Seconds", lambda point: point.seconds),
    "simulated_time": ("Simulated time", lambda point: point.simulated_time),
    "bytes": ("MB sent by clients", lambda point: point.bytes / 1e6),
}
_DASHES = ("-", "--", ":", "-.")
_MAX_PANELS = 12
_MAX_TICKS = 25


def draw_curves(report: Report, folder: Path) -> None:
    """The metric against each cost: the mean over seeds, in a band of one standard deviation."""
    for name, (title, cost) in _COSTS.items():
        figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
        axes = figure.subplots()
        for number, trials in enumerate(grouped(report.runs)):
            if (band := _band(trials, report.measure, cost)) is None:
                continue
            x, mean, std = band
            color = colormaps["tab10"](number % 10)
            label = _literal(", ".join(filter(None, [trials[0].strategy, trials[0].setting])))
            style = _DASHES[number // 10 % 4] if len(x) > 1 else "o"
            axes.plot(x, mean, style, color=color, label=label)
            axes.fill_between(x, mean - std, mean + std, color=color, alpha=0.15, linewidth=0)
        if not axes.lines:
            (folder / f"{name}.png").unlink(missing_ok=True)
            continue
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
        figure.set_figheight(4.5 + 0.1 * len(axes.lines))
        if report.target is not None:
            axes.axhline(report.target, color="grey", linestyle="--", linewidth=0.8)
        if name == "rounds":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        metric = _literal(str(report.measure).capitalize())
        axes.set(title=_literal(report.name), xlabel=title, ylabel=metric)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(folder / f"{name}.png")


def draw_partition(partitions: Mapping[str, FederatedData], path: Path) -> None:
    """Each client's training rows by label, with a panel for each setting that splits otherwise."""
    panels = list(partitions.items())[:_MAX_PANELS]
    figure = Figure(figsize=(8, 3.4 * len(panels)), dpi=130, layout="constrained")
    for place, (setting, data) in enumerate(panels, 1):
        axes = figure.add_subplot(len(panels), 1, place)
        counts = np.array(list(data.label_counts.values())).T
        image = axes.imshow(counts, aspect="auto", cmap="Blues", vmin=0, origin="lower")
        figure.colorbar(image, label="Training rows")
        _name_ticks(axes, list(data.label_counts), data.labels)
        axes.set(
            title=_literal(setting if len(panels) > 1 else "Partition"),
            xlabel="Client",
            ylabel="Label" if data.labels else "Tenth of the label's values",
        )
    figure.savefig(path)


def _band(
    trials: Sequence[Trial], measure: Measure, cost: Cost
) -> tuple[Floats, Floats, Floats] | None:
    curves = []
    for trial in trials:
        pairs = [(cost(point), measure.of(point)) for point in trial.history]
        if known := [pair for pair in pairs if None not in pair]:
            curves.append(np.array(known, dtype=float).T)
    if not curves:
        return None
    # Seeds reach a round at different costs. The mean would jump where one of them ends, so it
    # covers only the costs that all of them span.
    start, end = max(at[0] for at, _ in curves), min(at[-1] for at, _ in curves)
    x = np.unique(np.concatenate([at for at, _ in curves]).clip(start, end))
    values = np.array([np.interp(x, at, value) for at, value in curves])
    return x, values.mean(0), values.std(0, ddof=min(1, len(curves) - 1))


def _name_ticks(axes: Axes, clients: Sequence[str], labels: Sequence[str]) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    if len(clients) <= _MAX_TICKS:
        names = [_literal(name.removeprefix("client-")[:24]) for name in clients]
        slanted = sum(map(len, names)) > 60
        axes.set_xticks(
            range(len(names)), names, rotation=30 * slanted, ha="right" if slanted else "center"
        )
    if 0 < len(labels) <= _MAX_TICKS:
        axes.set_yticks(range(len(labels)), [_literal(label[:24]) for label in labels])


def _literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")
