"""A federation's settings, checked and with their defaults filled in."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fedcore.clients import ClientData, ClientId, Roster
from fedcore.engine.recording import Recording
from fedcore.engine.warning_channel import Origin
from fedcore.events import Event
from fedcore.metrics import Direction, Merge, Split
from fedcore.platform import GenericPlatform
from fedcore.ports.executor import Collective, Executor, WorkerConfig
from fedcore.ports.jobs import Notice
from fedcore.ports.plan import Mechanism, Plan
from fedcore.ports.platform import Mirror, Platform
from fedcore.ports.policy import Checkpointing, Schedule
from fedcore.settings.run import RunSettings
from fedcore.stores.saved_states import Snapshot
from fedcore.subscribers import Subscription

Criterion = tuple[str, Direction | None, Split]
"""A metric's name, the direction in which it is best, and its split."""


class RunConfig(Struct, frozen=True, kw_only=True):
    settings: RunSettings
    """`overlap` is decided, and so is `block_size` if the task trains clients together."""
    asked: frozenset[str]
    """Those of `overlap`, `block_size` and `test_clients` that the user set, rather than we."""
    setup: WorkerConfig
    plan: Plan
    roster: Roster
    config: Callable[[int], Mapping[str, Any]]
    schedules: tuple[Schedule, ...]
    test_clients: Sequence[ClientId] | None
    """None tests those of the round's cohort that have data for it."""
    merge: dict[str, Merge]
    checkpointing: Checkpointing
    executor: Executor | None
    """None leaves the choice until the platform has said how many ranks there are."""
    platform: Platform
    subscriptions: tuple[Subscription, ...]
    folder: Path | None
    mirror: Mirror | None
    assets: Mapping[str, bytes]
    followed: tuple[tuple[str, str, str], ...]
    """Each policy that follows a metric, with that metric's split and name."""
    notices: tuple[Notice, ...]
    """To warn of as the run starts."""
    origin: Origin
    bare_plan: Plan
    """Before `privacy` adapted it."""
    privacy: tuple[Mechanism, ...]
    snapshots: Checkpointing | None
    best_by: Criterion | None
    test_only: frozenset[ClientId]
    """The clients without training data, which are not in the roster."""
    tests_all: bool
    """A client that is added is tested if it has data for that."""
    added: dict[ClientId, ClientData]
    """What hosts have added to this federation's runs, so that its next start has that data too."""
    embedded: bool = False
    """Whether it was started with `start()`, and so runs beside the host's own work."""
    paused: bool = False
    past: Callable[[threading.Event], "Past"] | None = None
    """Builds the parent's rounds that a fork or a replay begins after. That may take long, so it is
    given the flag to stop."""
    recording: Recording | None = None


class Past(Struct, frozen=True, kw_only=True):
    """Another run's rounds, up to one of them."""

    round: int
    snapshot: Snapshot
    clients: Iterable[tuple[ClientId, bytes]]
    history: Iterable[Event]
    """The events of those rounds."""
    lasting: Sequence[Event]
    """Those that no recovery voids, such as commands and privacy charges."""
    notices: tuple[Notice, ...] = ()


def on_this_machine(run_config: RunConfig) -> RunConfig:
    """The configuration for an evaluation or a replay: no folder, subscribers or other ranks."""
    executor = run_config.executor
    return structs.replace(
        run_config,
        executor=None if isinstance(executor, Collective) else executor,
        platform=GenericPlatform(),
        subscriptions=(),
        folder=None,
        mirror=None,
        snapshots=None,
        notices=(),
        past=None,
    )
