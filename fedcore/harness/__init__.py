"""Experiments in plain values: one run, a sweep with its report, and the trained model."""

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
