"""The place that a run lives in. `GenericPlatform` is any one machine."""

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
"""Set on a run's own thread, so that one platform can serve runs in different folders."""

_chosen: Platform | None = None


class GenericPlatform:
    """One machine. Subclass it, and override what differs."""

    root: Path | None = None

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        """Checkpoints go under `root`, or else the run's folder, or else the current one."""
        self.root = None if root is None else Path(root)

    def consume_metrics(
        self, metrics: Mapping[str, float], iteration: int, context: Mapping[str, Any] | None = None
    ) -> None:
        """One machine has nowhere to send them: they are in the log already."""

    def create_checkpoint_directories(self, subdir_names: Sequence[str]) -> list[Path]:
        folders = [(self.root or RUN_FOLDER.get() or Path.cwd()) / name for name in subdir_names]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        return folders

    def get_distributed_addresses(self, verbose: bool = False) -> tuple[int, list[str] | None]:
        return 0, None

    def get_platform_context(self) -> dict[str, Any]:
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
        return []


def get_platform() -> Platform:
    """The platform that was set, or else the one that is detected, or else a `GenericPlatform`."""
    if _chosen is not None:
        return _chosen
    platform: Platform = next((kind for kind in _installed() if kind.detected()), GenericPlatform)()
    return platform


def set_platform(platform: Platform | None) -> None:
    """Choose the default for federations that are built later. None goes back to detecting it."""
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
