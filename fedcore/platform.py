"""Platforms, which tell a run where it is: on one machine, or as one rank of a cluster's job.

A platform gives the run its rank, says where checkpoints go, and describes the job for
`RunStarted.context`. One that raises is logged as `SubscriberFailed`, and the run goes on.
"""

import os
import platform
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fedcore.errors import InvalidInput
from fedcore.ports.platform import Platform

__all__ = ["RUN_FOLDER", "GenericPlatform", "Platform", "get_platform", "set_platform"]

RUN_FOLDER: ContextVar[Path | None] = ContextVar("fedcore_run_folder", default=None)
"""The folder of the run that is calling the platform, so that one platform can serve many runs."""

_chosen: Platform | None = None


class GenericPlatform:
    """The platform of any one machine. To write your own, subclass it and override what differs.

    Args:
        root: Where checkpoints go, in a subfolder named by the run's id. They then do not move with
            the run folder, which is the default place.
    """

    root: Path | None = None

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = None if root is None else Path(root)

    def consume_metrics(
        self, metrics: Mapping[str, float], iteration: int, context: Mapping[str, Any] | None = None
    ) -> None:
        """Do nothing with a round's metrics, since they are in the log already."""

    def create_checkpoint_directories(self, subdir_names: Sequence[str]) -> list[Path]:
        """Make these folders under `root`, or else in the run folder, or else in the current
        one."""
        folders = [(self.root or RUN_FOLDER.get() or Path.cwd()) / name for name in subdir_names]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        return folders

    def get_distributed_addresses(self, verbose: bool = False) -> tuple[int, list[str] | None]:
        """Rank 0 and no addresses, since this process runs alone."""
        return 0, None

    def get_platform_context(self) -> dict[str, Any]:
        """The host, the versions of Python, torch and fedcore, the git commit and the devices."""
        return {
            "platform": type(self).__name__,
            "host": platform.node(),
            "machine": platform.machine(),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "fedcore": metadata.version("fedcore"),
            "git_commit": _git_commit(),
            # Counting devices does not start CUDA in the host, as asking for their names would.
            "devices": ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))],
        }

    def get_default_callbacks(self) -> list[Callable[[Any], Any]]:
        """The subscribers that every run on this platform gets, which here is none."""
        return []


def get_platform() -> Platform:
    """The platform that was set, or else the one that is detected, or else a `GenericPlatform`.

    torchrun is detected before Slurm, and Slurm before Kubernetes.
    """
    if _chosen is not None:
        return _chosen
    platform: Platform = next((kind for kind in _installed() if kind.detected()), GenericPlatform)()
    return platform


def set_platform(platform: Platform | None) -> None:
    """Choose the platform of federations that are built later. None goes back to detecting it."""
    global _chosen
    _chosen = None if platform is None else checked_platform(platform)


def checked_platform(platform: Any) -> Platform:
    if isinstance(platform, type) or not isinstance(platform, Platform):
        raise InvalidInput(
            f"{platform!r} is not a platform. Pass an instance of a subclass of GenericPlatform."
        )
    return platform


@cache
def _installed() -> list[Any]:
    kinds = []
    for entry in metadata.entry_points(group="fedcore.platforms"):
        with suppress(ImportError):  # A platform that cannot be imported here is not this one.
            kinds.append(entry.load())
    return [kind for kind in kinds if hasattr(kind, "detected")]


def _git_commit() -> str | None:
    try:
        command = ["git", "rev-parse", "HEAD"]
        found = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.decode().strip() if found.returncode == 0 else None
