"""Boosted trees across four sites, against XGBoost on the pooled rows at equal settings.

The hospitals are UCI's Heart Disease files, collected and labelled by Andras Janosi, William
Steinbrunn, Matthias Pfisterer and Robert Detrano. The large table is made up.
"""

import argparse
import json
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import roc_auc_score

from bench.machine import RESULTS, data_folder, hardware
from fedcore import executors
from fedcore.analytics import BoostedTrees, Study
from fedcore.privacy import SecureAggregation

_SITES, _COLUMNS, _TREES, _DEPTH = 4, 30, 100, 4
_LABEL = "label"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench studies", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="to train on; 0 skips it")
    parser.add_argument("--splits", type=int, default=5, help="of the hospitals; 0 skips them")
    parser.add_argument("--workers", type=int, default=0, help="0 is a study's default")
    parser.add_argument("--secure", action="store_true", help="with secure aggregation")
    options = parser.parse_args(argv)
    warnings.filterwarnings("ignore", ".* has no value at")  # As is known of these hospitals.
    runs = {
        f"hospitals, split {seed}": _compare(*_hospitals(seed), {})
        for seed in range(options.splits)
    }
    if options.rows:
        settings = {
            "executor": executors.Processes(options.workers) if options.workers else None,
            "privacy": SecureAggregation() if options.secure else None,
        }
        runs[f"{options.rows:,} x {_COLUMNS}"] = _compare(*_made_up(options.rows), settings)
    print("| Table | AUC | XGBoost's | Seconds | XGBoost's | Ratio | CPU seconds | XGBoost's |")
    print("| --- " * 8 + "|")
    for name, (ours, theirs) in runs.items():
        print(
            f"| {name} | {ours['auc']:.4f} | {theirs['auc']:.4f} | {ours['seconds']:.1f} | "
            f"{theirs['seconds']:.1f} | {ours['seconds'] / theirs['seconds']:.1f} | "
            f"{ours['cpu']:.1f} | {theirs['cpu']:.1f} |"
        )
    print(f"\n{_TREES} trees of depth {_DEPTH}, timed from DataFrames to a model. CPU seconds are")
    print(
        f"those of this process alone. XGBoost {xgboost.__version__} has every core.\n{hardware()}"
    )
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "studies.json").write_text(json.dumps(runs, indent=2))
    return 0


def _compare(
    sites: Mapping[str, pd.DataFrame], test: pd.DataFrame, settings: Mapping[str, Any]
) -> list[dict[str, float]]:
    pooled, inputs = pd.concat(sites.values()), test.drop(columns=_LABEL)
    x, y = pooled[inputs.columns], pooled[_LABEL]

    def federated() -> Any:
        return (
            Study(BoostedTrees(_LABEL, trees=_TREES, depth=_DEPTH), sites, **settings).run().predict
        )

    def central() -> Any:
        own = {"objective": "binary:logistic", "max_depth": _DEPTH, "nthread": os.cpu_count()}
        return xgboost.train(own, xgboost.QuantileDMatrix(x, y), _TREES).inplace_predict

    found = []
    for fit in (federated, central):
        began, used = time.perf_counter(), time.process_time()
        predict = fit()
        spent = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - used}
        found.append(spent | {"auc": float(roc_auc_score(test[_LABEL], predict(inputs)))})
    return found


def _hospitals(seed: int) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """A quarter of each hospital's rows is held out."""
    sites, tests = {}, []
    for file in sorted(data_folder("heart-disease").glob("processed.*.data")):
        table = pd.read_csv(file, names=[*(f"x{n}" for n in range(13)), _LABEL], na_values="?")
        table = table.assign(**{_LABEL: (table[_LABEL] > 0) * 1}).sample(frac=1, random_state=seed)
        tests.append(table[: len(table) // 4])
        sites[file.name.split(".")[1]] = table[len(table) // 4 :]
    return sites, pd.concat(tests)


def _made_up(rows: int) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Effects that are linear, curved and joint; gaps in five columns; sites that differ."""
    draw, total = np.random.default_rng(0), rows + rows // 5
    x = draw.normal(size=(total, _COLUMNS))
    site = draw.integers(0, _SITES, total)
    x[:, :3] += site[:, None] / 2 - 0.75
    risk = x[:, :12] @ draw.normal(0, 0.3, 12) + x[:, 12] * x[:, 13] + np.sin(2 * x[:, 14])
    label = draw.random(total) < 1 / (1 + np.exp(0.5 - risk - (x[:, 15] > 1)))
    x[:, 10:15][draw.random((total, 5)) < 0.05] = np.nan
    table = pd.DataFrame(x).add_prefix("x").assign(**{_LABEL: label * 1})
    return {f"site{n}": table[:rows][site[:rows] == n] for n in range(_SITES)}, table[rows:]
