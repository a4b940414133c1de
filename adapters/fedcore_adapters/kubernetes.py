"""The platform of a Kubernetes pod. It never calls the API server."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from fedcore.errors import InvalidInput
from fedcore_adapters.cluster import ClusterPlatform, address, count, under_torchrun, variable

__all__ = ["KubernetesPlatform"]


class KubernetesPlatform(ClusterPlatform):
    """A pod, alone or as the rank `JOB_COMPLETION_INDEX` of an indexed Job.

    Kubernetes tells a pod neither its Job's size nor its headless Service, so the manifest gives
    those as `FEDCORE_RANKS` and `FEDCORE_SERVICE`. Without the first, each index is a run of its
    own, as in a sweep. The ranks meet at `JOB-0.SERVICE`, on port 29500 or `MASTER_PORT`.
    """

    facts: ClassVar[Mapping[str, str]] = {
        "kubernetes_job": "JOB_NAME",
        "kubernetes_index": "JOB_COMPLETION_INDEX",
        "kubernetes_pod": "POD_NAME",
        "kubernetes_namespace": "POD_NAMESPACE",
        "kubernetes_node": "NODE_NAME",
    }
    """The variables that are recorded in `RunStarted.context`, by their names there."""
    termination_log = Path("/dev/termination-log")

    @classmethod
    def detected(cls) -> bool:
        """Whether `KUBERNETES_SERVICE_HOST` is set, outside torchrun and Slurm."""
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        return in_pod and not under_torchrun() and "SLURM_JOB_ID" not in os.environ

    def ranks(self) -> tuple[int, list[str]]:
        """This pod's index and every pod's address. The list is empty without `FEDCORE_RANKS`."""
        if (size := count("FEDCORE_RANKS", 1)) < 2:
            return 0, []
        if "JOB_COMPLETION_INDEX" not in os.environ:
            raise InvalidInput(
                "FEDCORE_RANKS is set, but this pod has no index. Give its Job "
                "`completionMode: Indexed`."
            )
        rank = count("JOB_COMPLETION_INDEX")
        # An indexed Job's pods have the host names JOB-0, JOB-1 and so on.
        job = variable("JOB_NAME", socket.gethostname().partition(".")[0].removesuffix(f"-{rank}"))
        service = variable("FEDCORE_SERVICE", job)
        return rank, [address(f"{job}-{index}.{service}") for index in range(size)]

    def status_file(self) -> Path | None:
        """The pod's termination log if it can be written, which `kubectl describe pod` shows."""
        writable = os.access(self.termination_log, os.W_OK)
        return self.termination_log if writable else super().status_file()
