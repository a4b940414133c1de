"""Experiments in plain values: one run, a sweep with its report, and the trained model."""

from fedcore.harness.assembly import federation
from fedcore.harness.experiment import Experiment, Sweep
from fedcore.harness.exporting import export
from fedcore.harness.predictor import Predictor
from fedcore.harness.report import Report
from fedcore.harness.sweep import bench
from fedcore.harness.trace import write_trace

__all__ = [
    "Experiment",
    "Predictor",
    "Report",
    "Sweep",
    "bench",
    "export",
    "federation",
    "write_trace",
]
