"""Policies look at the log between rounds and say what should happen. The engine then does it.

A policy must answer from its arguments alone, because after a crash it is asked again.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.ports.store import EventStore


class Save(Struct, frozen=True):
    """Keep the weights of the round that just completed."""


class Delete(Struct, frozen=True):
    """Remove the checkpoint of an earlier round."""

    round: int


class Checkpointing(Protocol):
    """A policy that decides which rounds' weights are kept."""

    def checkpointing(self, round: int, store: EventStore) -> list[Save | Delete]:
        """Say what to save and delete, now that `round` has completed.

        Only rounds in `store.checkpoints()` may be deleted.
        """


class Stopping(Protocol):
    """A policy that may end a run early."""

    def stopping(self, round: int, store: EventStore) -> str | None:
        """The reason to end the run after `round`, if there is one. Round 0 is asked too."""


class Settings(Struct, frozen=True, kw_only=True):
    """The settings that a schedule may change from round to round."""

    config: dict[str, Any]
    """What the trainer and the tester are given."""
    cohort: int
    """How many clients train."""
    server_lr: float
    """The factor on the round's change of the parameters."""


class Schedule(Protocol):
    """A policy that changes settings as the run goes on."""

    def adjust(self, settings: Settings, round: int, store: EventStore) -> Settings:
        """The settings for `round`, given those that it would have without this schedule."""


class SampleRequest(Struct, frozen=True, kw_only=True):
    """What a sampler chooses from."""

    clients: Sequence[ClientId]
    """Every client, sorted. There may be millions: index it rather than copy it."""
    size: int
    """How many are wanted; never more than there are."""
    round: int
    """The round whose cohort is drawn, from 1."""
    seed: int
    """With `round`, the only source of randomness that a sampler may use."""
    store: EventStore
    """The run's log, to query."""


class Sampler(Protocol):
    """A policy that chooses each round's clients.

    For random choices, take `fedcore.seeds.numpy_generator(draw.seed, "cohort",
    draw.round)`. A sampler that never looks at `draw.store` may set `reads_store = False`, which
    lets a round begin while the last one is still being tested.
    """

    def sample(self, draw: SampleRequest) -> Sequence[ClientId]:
        """The round's cohort, each client at most once. Updates are summed in this order."""
