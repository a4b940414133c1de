"""What the Slurm, Kubernetes and torchrun platforms share. Each reads its launcher's variables."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from fedcore.errors import InvalidInput
from fedcore.events import Event, RoundCompleted, RunConfigured, RunFinished, RunStarted
from fedcore.platform import RUN_FOLDER, GenericPlatform
from fedcore.subscribers import Subscription

MAX_RANKS = 100_000


class ClusterPlatform(GenericPlatform):
    facts: ClassVar[Mapping[str, str]] = {}
    """The names under which variables are recorded with the run."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        """Checkpoints go under `root`, or else `FEDCORE_CHECKPOINT_ROOT`, or else the run
        folder."""
        super().__init__(root or os.environ.get("FEDCORE_CHECKPOINT_ROOT") or None)
        # Now, so that a bad variable stops the job before every rank takes itself for rank 0.
        self._rank, self._addresses = self.ranks()
        if self._rank >= max(len(self._addresses), 1):
            raise InvalidInput(
                f"This process has rank {self._rank}, but the job has only {len(self._addresses)} "
                "ranks. Check the variables that the launcher sets."
            )

    def ranks(self) -> tuple[int, list[str]]:
        """This process's rank and every rank's address. The list is empty if it runs alone."""
        raise NotImplementedError

    def status_file(self) -> Path | None:
        """Where to keep the line that says how far the run is, if anywhere."""
        folder = RUN_FOLDER.get()
        return folder and folder / "status.txt"

    def get_distributed_addresses(self, verbose: bool = False) -> tuple[int, list[str] | None]:
        addresses = list(self._addresses) if len(self._addresses) > 1 else None
        if verbose:
            print(f"Rank {self._rank} of {addresses or 'one'}", file=sys.stderr)
        return self._rank, addresses

    def get_platform_context(self) -> dict[str, Any]:
        found = {name: os.environ[key] for name, key in self.facts.items() if key in os.environ}
        return {**super().get_platform_context(), **found, "ranks": len(self._addresses) or 1}

    def get_default_callbacks(self) -> list[Callable[[Any], Any]]:
        file = self.status_file()
        kinds = (RunStarted, RunConfigured, RoundCompleted, RunFinished)
        return [] if file is None else [Subscription(StatusLine(file), kinds)]


class StatusLine:
    """Keeps one line in a file that says how far the run is, since a job has no terminal."""

    _MAX_BYTES = 4096  # Kubernetes shows no more.

    def __init__(self, file: Path) -> None:
        self._file = file
        self._rounds: int | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunConfigured):
            self._rounds = event.settings.get("rounds", self._rounds)
            return
        if isinstance(event, RunStarted):
            self._rounds = event.rounds
        goal = f" of {self._rounds}" if self._rounds else ""
        state = event.reason if isinstance(event, RunFinished) else "running"
        line = f"{state}, {event.round}{goal} rounds done"
        if isinstance(event, RunFinished) and event.error:
            line += f": {event.error}"
        self._file.write_bytes(line.encode(errors="replace")[: self._MAX_BYTES - 1] + b"\n")


def variable(name: str, default: str | None = None) -> str:
    if not (value := os.environ.get(name) or default):
        raise InvalidInput(f"The environment variable {name} is not set. Set it for every rank.")
    return value


def count(name: str, default: int | None = None, *, at_most: int = MAX_RANKS) -> int:
    text = variable(name, None if default is None else str(default))
    if not (text.isdecimal() and len(text) < 20 and int(text) <= at_most):
        raise InvalidInput(f"{name} must be a whole number up to {at_most}, not {text!r:.50}.")
    return int(text)


def address(host: str, default_port: int = 29500) -> str:
    port = count("MASTER_PORT", default_port, at_most=65535)
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def under_torchrun() -> bool:
    """torchrun may itself run under Slurm or Kubernetes, and then it is what numbers the ranks."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
