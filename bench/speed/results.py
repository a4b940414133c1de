"""What a run of the benchmark found, as it is kept in JSON."""

import statistics
from typing import Literal

import numpy as np
from msgspec import Struct

from bench.speed.workloads import WORKLOADS

MOST_DRIFT = 0.05
MOST_ACCURACY_GAP = 0.01
"""Runners sum in different orders, and training magnifies what that does to the last bits."""
_WITH_DROPOUT = 3
"""How many times as far apart runners may end if they draw different masks."""


class Repeat(Struct, frozen=True, kw_only=True):
    seconds: list[float]
    """Of each round but the first, and but the one in which memory was sampled."""
    first_round: float
    """Seconds from the start of the process to the end of its first round."""
    memory: int | None
    """The peak of the whole process tree's PSS in the sampled round, in bytes."""
    accuracy: float | None
    drift: float
    """How far the final weights are from the first runner's, as a share of the way they came."""


class Figures(Struct, frozen=True, kw_only=True):
    processes: int
    threads: int
    median: float
    quartiles: tuple[float, float]
    first_round: float
    memory: int | None
    repeats: list[Repeat]

    @classmethod
    def of(cls, repeats: list[Repeat], *, processes: int, threads: int) -> "Figures":
        seconds = [each for repeat in repeats for each in repeat.seconds]
        low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
        return cls(
            processes=processes,
            threads=threads,
            median=median,
            quartiles=(low, high),
            first_round=statistics.median(repeat.first_round for repeat in repeats),
            memory=max((repeat.memory for repeat in repeats if repeat.memory), default=None),
            repeats=repeats,
        )


class Results(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    hardware: str
    device: str
    figures: dict[str, dict[str, Figures]]
    """By workload, then by runner."""
    skipped: dict[str, str] = {}
    """Why a runner has no figures."""


def disagreements(results: Results) -> list[str]:
    """The runners that did not end where the first did, and so did not do the same work."""
    found = []
    for workload, runners in results.figures.items():
        repeats = [(name, each) for name, figures in runners.items() for each in figures.repeats]
        slack = _WITH_DROPOUT if WORKLOADS[workload].draws else 1
        for name, repeat in repeats:
            first, yardstick = repeats[0]
            gap = abs((repeat.accuracy or 0) - (yardstick.accuracy or 0))
            if not (repeat.drift <= slack * MOST_DRIFT and gap <= slack * MOST_ACCURACY_GAP):
                found.append(
                    f"{workload}: {name} disagrees with {first}, by {repeat.drift:.1%} in its "
                    f"weights and {gap:.1%} in accuracy."
                )
    return found
