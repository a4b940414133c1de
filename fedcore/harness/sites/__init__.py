"""An experiment at real sites: what `fedcore serve` offers, and what `fedcore join` makes of it.

The HTTP adapter builds those commands from these parts, and another transport could do the same.
"""

from fedcore.harness.sites.coordinator import ServedData
from fedcore.harness.sites.keys import (
    check_sweep,
    coordinator_rules,
    site_rules,
    study_rules,
    without_effect,
)
from fedcore.harness.sites.offer import ExperimentOffer
from fedcore.harness.sites.site import Site, SiteRun

__all__ = [
    "ExperimentOffer",
    "ServedData",
    "Site",
    "SiteRun",
    "check_sweep",
    "coordinator_rules",
    "site_rules",
    "study_rules",
    "without_effect",
]
