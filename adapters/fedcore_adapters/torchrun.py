"""The platform of `torchrun`."""

from collections.abc import Mapping
from typing import ClassVar

from fedcore_adapters.cluster import ClusterPlatform, address, count, under_torchrun, variable
from fedcore_adapters.kubernetes import KubernetesPlatform
from fedcore_adapters.slurm import SlurmPlatform

__all__ = ["TorchrunPlatform"]


class TorchrunPlatform(ClusterPlatform):
    """The ranks that `torchrun` started, or another launcher that sets the same variables.

    They meet at `MASTER_ADDR` and `MASTER_PORT`.
    """

    facts: ClassVar[Mapping[str, str]] = {
        **SlurmPlatform.facts,
        **KubernetesPlatform.facts,
        "torchrun_id": "TORCHELASTIC_RUN_ID",
        "torchrun_restarts": "TORCHELASTIC_RESTART_COUNT",
    }
    """The variables that are recorded in `RunStarted.context`, by their names there."""

    @classmethod
    def detected(cls) -> bool:
        """Whether `RANK`, `WORLD_SIZE` and `MASTER_ADDR` are set."""
        return under_torchrun()

    def ranks(self) -> tuple[int, list[str]]:
        """This process's rank, and for every rank the one address that torchrun tells."""
        if (size := count("WORLD_SIZE", 1)) < 2:
            return 0, []
        return count("RANK"), [address(variable("MASTER_ADDR"))] * size
