"""Run experiments that are described in plain values, and use the models that they train.

This is what `fedcore run`, `bench`, `export` and `predict` call. An
[`Experiment`][fedcore.harness.Experiment] has the keys of an experiment file.
[`federation`][fedcore.harness.federation] builds its one run, and [`bench`][fedcore.harness.bench]
runs its sweep.
"""

from fedcore.harness.assembly import federation
from fedcore.harness.experiment import Experiment, Sweep
from fedcore.harness.exporting import export, load_state_dict
from fedcore.harness.history import ending
from fedcore.harness.predictor import Predictor
from fedcore.harness.report import Report
from fedcore.harness.sweep import bench
from fedcore.harness.timing import STRAGGLES_AT
from fedcore.harness.toml import read_toml
from fedcore.harness.trace import write_trace

__all__ = [
    "STRAGGLES_AT",
    "Experiment",
    "Predictor",
    "Report",
    "Sweep",
    "bench",
    "ending",
    "export",
    "federation",
    "load_state_dict",
    "read_toml",
    "write_trace",
]
