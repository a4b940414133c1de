"""What got worse from one result to another.

A shared machine is faster in one hour than in the next, so a time counts only as a share of the
plain loop's or pfl's in the same run, wherever both results have one of them.
"""

from collections.abc import Iterator

from msgspec import Struct

from bench.speed.results import Figures, Results

TOLERANCE = 0.15


class Change(Struct, frozen=True):
    what: str
    factor: float
    """The new figure over the old. Less is better."""
    beyond_spread: bool = True

    @property
    def regressed(self) -> bool:
        return self.factor > 1 + TOLERANCE and self.beyond_spread

    def __str__(self) -> str:
        return f"{self.what}: {self.factor - 1:+.0%}{'  REGRESSION' if self.regressed else ''}"


def changes(old: Results, new: Results) -> Iterator[Change]:
    """For each of fedcore's runners and each workload that both results have."""
    for workload, after in new.figures.items():
        before = old.figures.get(workload, {})
        shared = [name for name in after if name in before]
        anchor = next((name for name in ("plain", "plain-threads", "pfl") if name in shared), None)
        pace = after[anchor].median / before[anchor].median if anchor else 1.0
        unit = f"against {anchor}" if anchor else "by the clock"
        for name in shared:
            if name.startswith("fedcore"):
                yield from _of_runner(f"{workload}, {name}", before[name], after[name], pace, unit)


def _of_runner(what: str, old: Figures, new: Figures, pace: float, unit: str) -> Iterator[Change]:
    apart = new.quartiles[0] / pace > old.quartiles[1]
    yield Change(f"{what}, time a round {unit}", new.median / pace / old.median, apart)
    if old.memory and new.memory:
        yield Change(f"{what}, memory", new.memory / old.memory)
