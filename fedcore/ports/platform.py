"""What a run needs from the machine or the job that it is in, and from remote storage."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Platform(Protocol):
    """What a run needs from the place where it runs.

    Subclass [`GenericPlatform`][fedcore.platform.GenericPlatform] and override what differs. A
    platform that is registered in the entry points `fedcore.platforms` also has the class method
    `detected()`. That is asked for every federation, so it must be quick and stay off the network.
    If `get_distributed_addresses` then gives several addresses, the run spans those ranks.
    """

    def consume_metrics(
        self, metrics: Mapping[str, float], iteration: int, context: Mapping[str, Any] | None = None
    ) -> None:
        """Take a completed round's metrics, named like "test/accuracy", with the run's context."""

    def create_checkpoint_directories(self, subdir_names: Sequence[str]) -> Sequence[Path | str]:
        """Make one folder for each name, and return them."""

    def get_distributed_addresses(self, verbose: bool = False) -> tuple[int, list[str] | None]:
        """This process's rank, and every rank's "host:port", or None if it is alone."""

    def get_platform_context(self) -> Mapping[str, Any]:
        """Plain values to record with the run, such as the job, the host and versions."""

    def get_default_callbacks(self) -> Sequence[Callable[[Any], Any]]:
        """Subscribers for every run on this platform."""


class Mirror(Protocol):
    """A copy of a run folder, from which another machine can resume the run.

    The engine calls it from one thread, while it holds the folder's lock. Meanwhile events may be
    appended to the log, but nothing else changes.
    """

    def restore(self, folder: Path) -> None:
        """Bring the folder up to date, if the mirror is ahead of it. Raising refuses the run."""

    def push(self, folder: Path, *, wait: bool) -> None:
        """Copy what is new. Called after each round; an error is reported and the run goes on.

        With `wait`, a privacy charge or the run's end must be safe before this returns: an error
        then fails the run.
        """
