"""Run one script on many ranks, under `torchrun`, `srun` or an indexed Kubernetes Job."""

from fedcore_adapters.distributed.executor import DistributedExecutor

__all__ = ["DistributedExecutor"]
