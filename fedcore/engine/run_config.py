"""A federation's settings, checked and with their defaults filled in."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from fedcore.clients import ClientId, Roster
from fedcore.engine.warning_channel import Origin
from fedcore.metrics import Merge
from fedcore.ports.executor import Executor, WorkerConfig
from fedcore.ports.jobs import Notice
from fedcore.ports.plan import Plan
from fedcore.ports.platform import Mirror, Platform
from fedcore.ports.policy import Checkpointing, Schedule
from fedcore.settings.run import RunSettings
from fedcore.subscribers import Subscription


class RunConfig(Struct, frozen=True, kw_only=True):
    settings: RunSettings
    """`overlap` is decided, and so is `block_size` if the task trains clients together."""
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
    embedded: bool = False
    """It runs beside the host's own work."""
