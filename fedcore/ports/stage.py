"""A stage is one step of an algorithm, with its client and server halves side by side.

Server optimizers, FedProx, compression, clipping and masking are all stages. A round calls:

    server   start (once), announce
    client   training (around the trainer), send
    server   receive (each update), combine (their sum), step (their mean), publish
    client   testing (around the tester)

`receive` and `combine` undo what `send` did, so they run last stage first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, ClassVar, NoReturn, Protocol, cast, runtime_checkable

import torch
from msgspec import Struct
from torch import nn

from fedcore.clients import ClientData, ClientId, Roster
from fedcore.context import Context
from fedcore.errors import InvalidInput
from fedcore.events import Event
from fedcore.ports.store import EventStore
from fedcore.ports.task import Task
from fedcore.results import TestResult, TrainResult
from fedcore.weights import Layout, Specs, Weights


class Update(Struct, frozen=True, kw_only=True):
    """One client's contribution to a round. Change it with `msgspec.structs.replace`."""

    client: ClientId
    examples: int
    weight: float
    """Its share of the mean. The receiver sets it to `examples`; only `receive` may change it."""
    delta: Weights
    """Trained minus global weights, as in `Layout.deltas()`. Between one stage's `send` and its
    `receive` it may hold any tensors, such as a compressed form. They may be on any device, may
    be changed in place, and are reused after the client's turn."""
    trained: Weights = {}
    """The trained weights, while they travel in place of `delta`, which is then empty. They do so
    only if no stage has `send`, and no stage ever sees them."""
    counters: Weights = {}
    """The trained values of integer and bool buffers; empty leaves them unchanged."""
    extras: Weights = {}
    """Further tensors, declared by `Stage.extras`. They are summed without weights, in their own
    dtype; integers wrap around."""


class Total(Struct, frozen=True, kw_only=True):
    """The accepted updates of a round, summed on the CPU."""

    delta: Weights
    """The sum of `weight * delta`. The mean is this divided by `weight`."""
    weight: float
    clients: tuple[ClientId, ...]
    counters: Weights = {}
    extras: Weights = {}


@dataclass(slots=True, kw_only=True)
class ReceiveContext:
    """What `receive` knows. It may run in a worker, so it has no server state."""

    round: int
    seed: int
    layout: Layout
    weights: Weights
    """The global weights that the client started from. Read only."""
    staleness: int
    """How many rounds older than the newest those weights are."""
    announced: Weights
    """What this stage's `announce` returned. Read only."""


@dataclass(slots=True, kw_only=True)
class Workload:
    """What a client's turn runs, and on what."""

    task: Task
    data: ClientData
    """A stage's `training` may replace it before the trainer starts."""
    config: Mapping[str, Any]


def _only_in_send(*arguments: Any) -> NoReturn:
    raise InvalidInput("retrain() and evaluate() need the model, so call them in a stage's send().")


OWN_MODEL = ":model"
"""A key of `ClientContext.state`: tensors by name, which a result's `client_model` loads."""

Around = Callable[["ClientContext"], AbstractContextManager[object]]
"""A function of the form of `Stage.training`."""


@dataclass(slots=True, kw_only=True)
class ClientContext(ReceiveContext):
    """What a stage's client half knows of one client's turn."""

    model: nn.Module
    tensors: Weights
    """The model's live tensors, under the layout's names. `send` must not read them."""
    context: Context
    state: dict[str, Any]
    """This stage's own state for this client: saved, and rolled back with a rejected update."""
    note: bytes
    """What this stage's `brief` wrote to this client."""
    memory: dict[str, Any] = field(default_factory=dict)
    """Shared by `answer`, `training` and `send` for this client and round, and never saved."""
    workload: Workload = field(default=cast(Workload, None))
    """All stages of a turn have the same one."""
    result: TrainResult | None = None
    """What the trainer returned, from the moment it has."""
    retrain: Callable[[Around, dict[str, Any]], TrainResult] = _only_in_send
    """In `send`, `retrain(around, state)` runs the trainer again from the global weights, inside
    `around` and no stage's `training`, with `state` as `Context.state`. The update is unchanged."""
    evaluate: Callable[[], TestResult] = _only_in_send
    """In `send`, the tester's result for the round's starting weights on the training data."""


@dataclass(slots=True, kw_only=True)
class ServerContext:
    """What a stage's server half knows and may do."""

    round: int
    seed: int
    layout: Layout
    weights: Weights
    """The global weights before this round. Read only."""
    population: int
    extras: Specs = field(default_factory=dict)
    """What all the other stages declare as extras."""
    store: EventStore
    state: dict[str, Any]
    """This stage's own tensors and plain values, saved with each round."""
    log: Callable[[str, float], None]
    """Add a value to this round's "train" metrics."""
    record: Callable[[Event], None]
    """Append an event, and return only when it is durable."""
    ask: Callable[[Mapping[ClientId, bytes]], dict[ClientId, bytes]]
    """Send each client a message for this stage's `answer`. Those that fail give no reply."""
    generator: torch.Generator = field(default_factory=torch.Generator)
    """Seeded for this stage and round. Draw from it, and never from the host's global ones."""
    clients: Roster = field(default_factory=lambda: Roster(()))
    """The names of this round's clients, which a host may change."""
    warn: Callable[[str, str], None] = lambda code, message: None
    """`warn(code, message)` raises one of the run's warnings, once for each code."""


class Capability(Flag):
    """What a stage does beyond the server's own step. The engine plans a run by these."""

    NONE = 0
    ANNOUNCES = auto()
    """It has `announce`, so a round cannot begin until the last one is committed."""
    WRAPS_TRAINING = auto()
    """It has `training`, so clients train one by one."""
    WRAPS_TESTING = auto()
    SENDS = auto()
    """It has `send`, so clients train one by one, and upload differences rather than weights."""
    RECEIVES = auto()
    """It has `receive`, which needs single updates, and so rules out a protected sum."""
    ADDS_EXTRAS = auto()
    """It has `extras`, which no robust rule checks and no privacy noise covers."""
    BRIEFS = auto()
    """It has `brief`, so a round cannot begin until the last one is committed."""
    ANSWERS = auto()
    NOISES = auto()
    """It adds privacy noise at the client, so a site lets nothing else leave."""
    CLIENT_HALF = WRAPS_TRAINING | WRAPS_TESTING | SENDS | ANSWERS
    """With any of these, real sites need the stage's class."""


CAPABILITY_OF_HOOK = {
    "announce": Capability.ANNOUNCES,
    "training": Capability.WRAPS_TRAINING,
    "testing": Capability.WRAPS_TESTING,
    "send": Capability.SENDS,
    "receive": Capability.RECEIVES,
    "extras": Capability.ADDS_EXTRAS,
    "brief": Capability.BRIEFS,
    "answer": Capability.ANSWERS,
}


class Stage(Struct, frozen=True, kw_only=True):
    """Subclass it with settings as fields, and override the hooks that you need.

    A stage is copied to workers and rebuilt at sites from its fields, so they should be plain
    values, and whatever changes belongs in `ServerContext.state` or `ClientContext.state`. A client
    hook that raises fails that client; `InvalidUpdate` from `send` or `receive` rejects its update;
    and `RoundAborted` from `brief`, `combine` or `step` keeps the old model.
    """

    capabilities: ClassVar[Capability] = Capability.NONE
    """What this class adds to its bases'. One that declares none gets those of its hooks."""

    def settings(self) -> dict[str, Any]:
        """What is logged of this stage, and must be the same when a run is resumed."""
        return {name: getattr(self, name) for name in self.__struct_fields__}

    def stays_local(self, name: str, model: nn.Module) -> bool:
        """Whether the model's tensor of this name is left out of updates."""
        return False

    def local_tensors(self, names: Iterable[str], model: nn.Module) -> set[str]:
        """`stays_local` for all names at once, for a stage whose answer needs the whole model."""
        return {name for name in names if self.stays_local(name, model)}

    def extras(self, layout: Layout) -> Specs:
        """The tensors that every update must have in `extras` once it is received."""
        return {}

    def start(self, server: ServerContext) -> None:
        """Called on every start and resume, before any round. It may refuse by raising."""

    def announce(self, server: ServerContext) -> Weights:
        """Tensors that go to every client with the weights."""
        return {}

    def training(self, visit: ClientContext) -> AbstractContextManager[None]:
        return nullcontext()

    def send(self, update: Update, visit: ClientContext) -> Update:
        return update

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        """The update may come from a faulty site: check what you decode."""
        return update

    def combine(self, total: Total, server: ServerContext) -> Total:
        return total

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        """Turn the mean delta into the change to make. `delta` may be changed in place.

        The engine then adds it to the weights, scaled for parameters by the server's rate.
        """
        return delta

    def publish(self, weights: Weights, server: ServerContext) -> Weights:
        """The weights to test, checkpoint and return, given the new global ones (read only)."""
        return weights

    def testing(self, visit: ClientContext) -> AbstractContextManager[None]:
        return nullcontext()


class InteractiveStage(Stage, frozen=True, kw_only=True):
    """A stage that exchanges messages with single clients, as secure aggregation does."""

    seals: ClassVar[bool] = False
    """`send` masks the whole update into `extras`, and `combine` rebuilds the sum. No other
    stage's `receive` is then called."""

    def sealed(self, layout: Layout, others: Specs) -> Specs:
        """For a stage that `seals`: all that a sent update holds, given the others' extras."""
        return self.extras(layout)

    def brief(
        self, cohort: Sequence[ClientId], server: ServerContext
    ) -> Mapping[ClientId, bytes] | None:
        """After `announce`: a message for each client that may train, or None for no messages.

        A client that is left out is dropped from the round.
        """
        return None

    def answer(self, message: bytes, client: ClientId, memory: dict[str, Any]) -> bytes:
        """A client's reply to `ServerContext.ask`. `memory` is its `ClientContext.memory`."""
        return b""


@runtime_checkable
class AnswersFromWorkload(Protocol):
    """An interactive stage whose replies depend on the client's task and data."""

    def answer_from(self, message: bytes, workload: Workload) -> bytes:
        """Called in place of `answer`."""


def capabilities_of(*stages: Stage) -> Capability:
    """All that any of these stages does."""
    found = Capability.NONE
    for kind in {base for stage in stages for base in type(stage).__mro__} - {InteractiveStage}:
        if isinstance(declared := vars(kind).get("capabilities"), Capability):
            found |= declared
        else:
            for hook in CAPABILITY_OF_HOOK.keys() & vars(kind):
                found |= CAPABILITY_OF_HOOK[hook]
    return found


def masking_stage(stages: Sequence[Stage]) -> InteractiveStage | None:
    return next((each for each in cast(Sequence[InteractiveStage], stages) if each.seals), None)


def overrides(stage: Stage, hook: str) -> bool:
    return getattr(type(stage), hook) is not getattr(Stage, hook)


def extras_of(stages: Sequence[Stage], layout: Layout, *, but: Stage | None = None) -> Specs:
    return {n: spec for s in stages if s is not but for n, spec in s.extras(layout).items()}
