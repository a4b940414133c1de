"""What the leader and a follower say to each other: MessagePack, never a pickle."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct, json, structs
from torch import Tensor

from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.errors import InvalidInput
from fedcore.formats import identifier_of
from fedcore.ports.executor import ClusterInfo, WorkerConfig
from fedcore.ports.jobs import Broadcast, Job, Progress
from fedcore.weights import Layout, Weights
from fedcore.work import messages


class _RankMessage(Struct, frozen=True, tag=True):
    pass


class Hello(_RankMessage, frozen=True):
    """A follower's first message. Each rank built its own federation, and they must be alike."""

    capacity: int
    layout: Layout
    settings: dict[str, str]

    @classmethod
    def of(cls, setup: WorkerConfig, cluster: ClusterInfo, capacity: int) -> "Hello":
        terms, roster = setup.terms, cluster.roster
        names: list[ClientId] = [roster[0], roster[len(roster) // 2], roster[-1]]
        settings = {
            **{n: v for n, v in structs.asdict(terms).items() if isinstance(v, int | float)},
            "threads": setup.threads,
            "kind of device": torch.device(setup.device).type,
            "number of clients": len(roster),
            "names of clients": names,
            "strategy": [(identifier_of(type(stage)), stage.settings()) for stage in terms.stages],
            "torch release": torch.__version__,
        }
        encode = json.Encoder(enc_hook=lambda value: type(value).__name__, order="sorted").encode
        return cls(capacity, terms.layout, {k: encode(v).decode() for k, v in settings.items()})

    def difference(self, other: "Hello") -> str | None:
        for name, value in self.settings.items():
            if other.settings.get(name) != value:
                return f"its {name} is {other.settings.get(name)}, not {value}"
        return self.layout.difference(other.layout)


class RankProgress(_RankMessage, frozen=True):
    progress: Progress


class ResultReady(_RankMessage, frozen=True):
    """The job's result, of `size` bytes, waits to be fetched."""

    job: int
    size: int


class RankFailed(_RankMessage, frozen=True):
    error: str


class Load(_RankMessage, frozen=True):
    """`size` bytes of bulk follow: the weights, or the rest of the broadcast, for later jobs."""

    weights: bool
    size: int


class Submit(_RankMessage, frozen=True):
    job: Job
    """Its broadcast is empty, and stands for what was last loaded."""


class Fetch(_RankMessage, frozen=True):
    job: int


class Abandon(_RankMessage, frozen=True):
    pass


class FinishRun(_RankMessage, frozen=True):
    """The weights that were last loaded are the final ones."""

    rounds: int
    reason: str


FollowerMessage = Hello | RankProgress | ResultReady | RankFailed
LeaderMessage = Load | Submit | Fetch | Abandon | FinishRun | RankFailed


def pack_broadcast(broadcast: Broadcast) -> Tensor:
    """All but the weights. The config goes as a state, which keeps tuples, arrays and tensors."""
    try:
        config = states.flatten(broadcast.config)
    except InvalidInput as error:
        raise InvalidInput(
            "config cannot be sent to other ranks, since nothing is unpickled there. Make code "
            f"a default of the trainer instead. {str(error).replace('state', 'config', 1)}"
        ) from None
    return messages.as_tensor(
        (broadcast.round, broadcast.rounds, broadcast.staleness, broadcast.announced, config)
    )


def unpack_broadcast(data: Tensor) -> Broadcast:
    round, rounds, staleness, announced, flat = messages.decode(
        data, tuple[int, int, int, dict[int, Weights], Weights]
    )
    config: Mapping[str, Any] = states.unflatten(flat)
    return Broadcast(
        round=round,
        rounds=rounds,
        weights={},
        staleness=staleness,
        announced=announced,
        config=config,
    )
