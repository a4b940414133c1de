"""A study's plots. They are drawn without pyplot, so they need no screen and set no state."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from fedcore.errors import MissingExtra

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
except ImportError as error:
    raise MissingExtra.of("Drawing plots (which --no-plots leaves out)", "plots") from error

Line = ArrayLike

_MOST_LINES = 10


def forest(
    points: Mapping[str, tuple[float, float, float]], title: str, label: str, *, ratios: bool
) -> Figure:
    """Each term's estimate, and the two ends of its interval."""
    figure, axes = _figure(title, label[0].upper() + label[1:], "", 1.5 + 0.35 * len(points))
    for place, (value, low, high) in enumerate(points.values()):
        axes.plot([low, high], [place, place], color="C0")
        axes.plot([value], [place], "s", color="C0")
    axes.axvline(int(ratios), color="grey", linestyle="--", linewidth=0.8)
    if ratios:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        ticks = (1,) if high > 1000 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
        axes.xaxis.set_major_locator(LogLocator(subs=list(ticks)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(points)), [_literal(term) for term in points])
    axes.set_ylim(len(points) - 0.5, -0.5)
    return figure


def survival(curves: Mapping[str, Sequence[Line]], title: str, time: str) -> Figure:
    """Each curve's times, its values, and the two ends of its interval."""
    figure, axes = _figure(title, time, "Survival")
    for name, (times, values, low, high) in curves.items():
        (line,) = axes.step(times, values, where="post", label=_literal(name))
        axes.fill_between(times, low, high, step="post", color=line.get_color(), alpha=0.15, lw=0)
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    if len(curves) > 1:
        axes.legend(axes.lines, [_literal(name) for name in curves], frameon=False)
    return figure


def unit_square(
    curves: Mapping[str, tuple[Line, Line]], title: str, x: str, y: str, marker: str = ""
) -> Figure:
    """For ROC and calibration. The first curve is that of all sites."""
    figure, axes = _figure(title, x, y, 5.5, 5.5)
    shown = list(curves.items())[: _MOST_LINES + 1]
    for place, (_, (xs, ys)) in enumerate(shown):
        own = {"linewidth": 1, "alpha": 0.7} if place else {"linewidth": 2, "color": "black"}
        axes.plot(xs, ys, marker=marker, markersize=4, zorder=3 - bool(place), **own)
    axes.legend(axes.lines, [_literal(name) for name, _ in shown], frameon=False, loc="lower right")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=0.8)
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    return figure


def _figure(
    title: str, x: str, y: str, height: float = 4.5, width: float = 7
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, min(height, 100)), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(title=_literal(title), xlabel=_literal(x), ylabel=y)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _literal(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return text[:80].replace("$", r"\$")
