"""The work that the engine hands to an executor, and what comes back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from msgspec import Struct, structs

from fedcore.clients import ClientData, ClientId
from fedcore.metrics import Metrics, Split
from fedcore.ports.stage import Total, Update
from fedcore.weights import Weights

Kind = Literal["train", "test", "ask"]
"""What a job's clients do: train, test, or answer a stage's message."""
T = TypeVar("T")

IN_GROUP = -1
"""The position that a worker reports while it trains several of a job's clients at once."""
_SINGLES = 16


class Broadcast(Struct, frozen=True, kw_only=True, eq=False):
    """What many jobs share. It never changes, so executors send each one once, by identity.

    A round's test and the next round's training usually share the very same `weights` dict.
    """

    round: int
    weights: Weights
    """The weights to start from or to test. An "ask" job has none."""
    staleness: int = 0
    """How many rounds older than the newest those weights are."""
    announced: dict[int, Weights] = {}
    """What each stage's `announce` returned, by the stage's index in the plan."""
    config: Mapping[str, Any] = {}
    rounds: int = 0
    """The run's last round, where that is not the one that the workers started with."""
    clients: Mapping[Any, ClientData] = {}
    """The data of clients that were added after the workers started."""


class Assignment(Struct, frozen=True, omit_defaults=True):
    """One client's part of a job. `client` is None for the central test."""

    client: ClientId | None
    state: bytes | None = None
    """The `Outcome.state` of its last update that counted. The engine never looks inside."""
    memory: bytes | None = None
    """The client's last `Outcome.memory` in this round. A real site keeps its own instead."""
    notes: dict[int, bytes] = {}
    """Each stage's `brief` by its index, or in an "ask" job the one message to answer."""
    excuse: str | None = None
    """If set, the client is not run, and fails with this error."""
    alone: bool = False
    """It may not train in a group, since a worker's death must be traced to its client."""

    def excused(self) -> "Outcome":
        """Give the outcome of a client that is not run because it has an `excuse`."""
        return Outcome(client=self.client, status="failed", problem=self.excuse or "")


class Job(Struct, frozen=True, kw_only=True):
    """A block of clients, which one worker runs, and sums, in order."""

    id: int
    kind: Kind
    broadcast: Broadcast
    assignments: tuple[Assignment, ...]

    def training(self, *, alone: bool) -> "Job":
        """Give this job again, with every client's `alone` set to this value."""
        assignments = (structs.replace(each, alone=alone) for each in self.assignments)
        return structs.replace(self, assignments=tuple(assignments))

    def excusing(self, position: int, error: str) -> "Job":
        """Give this job again, without the client that killed its worker or ran out of time."""
        assignments = list(self.training(alone=False).assignments)
        assignments[position] = structs.replace(assignments[position], excuse=error)
        return structs.replace(self, assignments=tuple(assignments))


class Notice(Struct, frozen=True):
    """Trouble that a client met, and that the run turns into a warning."""

    code: str
    message: str
    subject: str = ""
    """What tells this cause apart from others with the same code."""


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What became of one assignment."""

    client: ClientId | None
    status: Literal["done", "rejected", "failed"] = "done"
    problem: str = ""
    """Why it failed or was rejected."""
    refused: str = ""
    """The rule of a site's policy that made it fail, if any. `problem` then holds no data."""
    absent: bool = False
    """It failed because the client is away or takes no more turns: the trainer is not to blame."""
    metrics: Metrics = {}
    examples: dict[Split, int] = {}
    size: int = 0
    """The update's bytes, as sent."""
    state: bytes | None = None
    """The client's new state, or None if it is unchanged."""
    memory: bytes | None = None
    reply: bytes = b""
    testable: bool = False
    """The client that trained also has "val" or "test" data."""
    unchanged: bool = False
    """The trainer changed no parameter."""
    method: str = ""
    """How it trained and why, if the task has a choice. Only a group's first client says."""
    dynamic: bytes | None = None
    """The model's dynamic state, encoded."""
    notices: tuple[Notice, ...] = ()
    started: float = 0.0
    seconds: float = 0.0
    worker: int = 0


class Result(Struct, frozen=True, kw_only=True):
    """What a job gives back."""

    outcomes: tuple[Outcome, ...]
    """One for each assignment, in order."""
    total: Total | None = None
    """The sum of the accepted updates that weigh anything, if there are any."""
    updates: tuple[Update, ...] = ()
    """Those updates themselves, if the plan has an aggregator; `total.delta` is then empty."""


class Progress(Struct, frozen=True):
    """A value that a client reported with `Context.log` while its job runs."""

    job: int
    client: ClientId | None
    split: Split
    name: str
    value: float


class Finished(Struct, frozen=True):
    """The news that a job's result is ready to take."""

    job: int


def blocks(cohort: Sequence[T], count: int | None = None) -> list[Sequence[T]]:
    """Cut the cohort into blocks of nearly equal length, each of which one worker sums.

    The cut depends on the cohort's size alone, so the sum does not depend on the workers. With
    about twice its square root of blocks, there are enough to balance the workers, and few sums to
    add up. In a small cohort each client is a block, so the sum is the plain one from the left.
    """
    size = len(cohort)
    count = min(size, count or max(_SINGLES, 2 * math.isqrt(size)))
    return [cohort[size * index // count : size * (index + 1) // count] for index in range(count)]
