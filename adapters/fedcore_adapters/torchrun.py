"""Ranks that `torchrun` started, or another launcher that sets its variables."""

from collections.abc import Mapping
from typing import ClassVar

from fedcore_adapters.cluster import ClusterPlatform, address, count, under_torchrun, variable
from fedcore_adapters.kubernetes import KubernetesPlatform
from fedcore_adapters.slurm import SlurmPlatform

__all__ = ["TorchrunPlatform"]


class TorchrunPlatform(ClusterPlatform):
    facts: ClassVar[Mapping[str, str]] = {
        **SlurmPlatform.facts,
        **KubernetesPlatform.facts,
        "torchrun_id": "TORCHELASTIC_RUN_ID",
        "torchrun_restarts": "TORCHELASTIC_RESTART_COUNT",
    }

    @classmethod
    def detected(cls) -> bool:
        return under_torchrun()

    def ranks(self) -> tuple[int, list[str]]:
        """torchrun tells only where the ranks meet, so that is every rank's address."""
        if (size := count("WORLD_SIZE", 1)) < 2:
            return 0, []
        return count("RANK"), [address(variable("MASTER_ADDR"))] * size
