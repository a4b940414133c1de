"""`python -m bench loading`: `fedcore.data.load` on a large CSV, beside `pandas.read_csv`.

pandas only parses. `load` also infers each column's kind, holds out a test set, fits and applies
the preprocessing, and deals the rows to 10 clients.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from bench.machine import hardware
from fedcore.data import load

_MOST_TIMES_PANDAS = 5


def numbers(rows: int) -> dict[str, Any]:
    """Nine floats and a class."""
    random = np.random.default_rng(0)
    columns = {f"x{n}": random.normal(size=rows).round(4) for n in range(9)}
    return columns | {"outcome": random.integers(2, size=rows)}


def survey(rows: int) -> dict[str, Any]:
    """Small whole numbers and short words, on which pandas is at its fastest."""
    random = np.random.default_rng(0)
    columns = {f"q{n}": random.integers(1, 10 + 18 * n, rows) for n in range(6)}
    words = {f"a{n}": random.choice(["yes", "no", "maybe"], rows) for n in range(3)}
    return {**columns, **words, "outcome": random.integers(2, size=rows)}


def mixed(rows: int) -> dict[str, Any]:
    """An identifier, whole numbers, floats with gaps, categories, a date and a time."""
    random = np.random.default_rng(0)
    gaps = random.random(rows) < 0.05
    return {
        "record": np.strings.add("R", (10**7 + random.permutation(rows)).astype(str)),
        "age": random.integers(18, 95, rows),
        "weight": np.where(gaps, np.nan, random.normal(78, 14, rows).round(1)),
        "dose": random.lognormal(size=rows).round(3),
        "cost": random.lognormal(7, 1, rows).round(2),
        "sex": random.choice(["female", "male"], rows),
        "city": random.choice(["Zürich", "Long Beach, CA", "Budapest", "Cleveland"], rows),
        "born": np.datetime64("1930-01-01") + random.integers(27_000, size=rows),
        "seen": np.datetime64("2020-01-01T00:00:00") + random.integers(10**8, size=rows),
        "outcome": random.choice(["healthy", "ill"], rows),
    }


_TABLES: dict[str, tuple[Callable[[int], dict[str, Any]], dict[str, str]]] = {
    "numbers": (numbers, {}),
    "survey": (survey, {}),
    "mixed": (mixed, {}),
    "semicolons": (numbers, {"sep": ";", "decimal": ","}),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench loading", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_TABLES, default=list(_TABLES))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5, help="the median of these counts")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args(argv)
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{options.rows:,} rows by 10 columns on {hardware()}, pandas {pandas.__version__}\n")
    print("| Table | MB | pandas, s | fedcore, s | Ratio |\n| --- | --- | --- | --- | --- |")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            (columns, dialect), path = _TABLES[name], Path(folder, f"{name}.csv")
            pandas.DataFrame(columns(options.rows)).to_csv(path, index=False, **dialect)
            readers = partial(pandas.read_csv, path, **dialect), partial(_load, path, options.rows)
            turns = [[_timed(each, clock) for each in readers] for _ in range(options.repeats)]
            theirs, ours = map(statistics.median, zip(*turns, strict=True))
            ratios.append(ours / theirs)
            size = path.stat().st_size / 1e6
            print(f"| {name} | {size:.0f} | {theirs:.2f} | {ours:.2f} | {ratios[-1]:.1f} |")
    return int(max(ratios) > _MOST_TIMES_PANDAS)


def _load(path: Path, rows: int) -> None:
    if (found := load(path, label="outcome").examples) != rows:
        raise SystemExit(f"{path.name}: {found:,} of {rows:,} rows were loaded.")


def _timed(function: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    function()
    return clock() - start
