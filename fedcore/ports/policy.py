"""Policies look at the store between rounds and say what should happen. The engine does it.

A policy must answer from its arguments alone: after a crash it is asked again.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.ports.store import EventStore


class Save(Struct, frozen=True):
    """Keep the weights of the round that just completed."""


class Delete(Struct, frozen=True):
    round: int


class Checkpointing(Protocol):
    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]: ...


class Stopping(Protocol):
    def stopping(self, round: int, store: EventStore) -> str | None:
        """The reason to end the run after `round`, if there is one. Round 0 is asked too."""


class Settings(Struct, frozen=True, kw_only=True):
    """What may change from round to round."""

    config: dict[str, Any]
    cohort: int
    server_lr: float


class Schedule(Protocol):
    def adjust(self, settings: Settings, round: int, store: EventStore) -> Settings:
        """The settings for `round`, given those that it would have without this schedule."""


class SampleRequest(Struct, frozen=True, kw_only=True):
    """What a sampler chooses from."""

    clients: Sequence[ClientId]
    """Every client, sorted. There may be millions: index it rather than copy it."""
    size: int
    """How many are wanted; never more than there are."""
    round: int
    seed: int
    store: EventStore


class Sampler(Protocol):
    def sample(self, draw: SampleRequest) -> Sequence[ClientId]:
        """The round's cohort, each client at most once. Updates are summed in this order."""
