"""Differential privacy with an enforced budget, and secure aggregation."""

from fedcore.privacy.central import CentralDP, SimulatedCohort
from fedcore.privacy.clipping import AdaptiveClipping
from fedcore.privacy.example.mechanism import ExampleDP
from fedcore.privacy.local import LocalDP
from fedcore.privacy.secure.mechanism import SecureAggregation

__all__ = [
    "AdaptiveClipping",
    "CentralDP",
    "ExampleDP",
    "LocalDP",
    "SecureAggregation",
    "SimulatedCohort",
]
