"""A stage is one step of an algorithm, with its client and server halves side by side.

Server optimizers, FedProx, compression, clipping and masking are all stages. A run's stages form
one list: the strategy's, then those of differential privacy, then compression, then secure
aggregation. Each hook is called on every stage in that order, except `receive` and `combine`, which
undo what `send` did and so start with the last stage.

| When | Where | Hooks, in order |
| --- | --- | --- |
| Before any round | server | `stays_local` or `local_tensors`, `settings`, `start` |
| Whenever needed | both | `extras` |
| A round begins | server | `announce`, `brief` |
| The server asks | client | `answer` |
| Each turn | client | `training`, `send` |
| Each update | server | `receive` |
| Once a round | server | `combine`, `step`, `publish` |
| Each test | client | `testing` |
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
    """The client's name."""
    examples: int
    """How many examples it trained on."""
    weight: float
    """Its share of the mean. The receiver sets it to `examples`; only `receive` may change it."""
    delta: Weights
    """Trained minus global weights, by name, for parameters and float buffers. Narrow floats are
    widened to float32. Between one stage's `send` and its `receive` it may hold any tensors, such
    as a compressed form. They may be on any device and may be changed in place. Their memory is
    reused after the client's turn, so clone what you keep."""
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
    """The sum of the updates' weights."""
    clients: tuple[ClientId, ...]
    """The clients whose updates are in the sum."""
    counters: Weights = {}
    """The largest value that any client sent for each integer or bool buffer."""
    extras: Weights = {}
    """The plain sum of the updates' extras."""


@dataclass(slots=True, kw_only=True)
class ReceiveContext:
    """What a stage's `receive` is told. It may run in a worker, so it has no server state."""

    round: int
    """The round's number, from 1."""
    seed: int
    """The federation's seed. Derive your own from it with [`fedcore.seeds`][fedcore.seeds]."""
    layout: Layout
    """The model's tensors. `layout.having("parameter")` gives the shape and dtype of each parameter
    that travels, by name. The other roles are "buffer", "counter" and "local"."""
    weights: Weights
    """The global weights that the client started from. Read only."""
    staleness: int
    """How many rounds older than the newest those weights are."""
    announced: Weights
    """What this stage's `announce` returned. Read only."""


@dataclass(slots=True, kw_only=True)
class Workload:
    """The task that a client's turn runs, with its data and config."""

    task: Task
    """The task, whose trainer or tester is called."""
    data: ClientData
    """A stage's `training` may replace it before the trainer starts."""
    config: Mapping[str, Any]
    """The round's `config`."""


def _only_in_send(*arguments: Any) -> NoReturn:
    raise InvalidInput("retrain() and evaluate() need the model, so call them in a stage's send().")


OWN_MODEL = ":model"
"""The key of `ClientContext.state` under which a stage keeps a client's personal model, as tensors
by name. A result's `client_model` loads them."""

Around = Callable[["ClientContext"], AbstractContextManager[object]]
"""A function of the form of `Stage.training`: it takes the context and gives a context manager."""


@dataclass(slots=True, kw_only=True)
class ClientContext(ReceiveContext):
    """What a stage's client hooks are told about one client's turn or test."""

    model: nn.Module
    """The worker's copy of the model, which starts with the global weights."""
    tensors: Weights
    """The model's live tensors, under the layout's names. `send` must not read them, because the
    update may have been computed in their memory."""
    context: Context
    """The `Context` that the trainer gets, with the client's name and device."""
    state: dict[str, Any]
    """This stage's own state for this client. It is saved with the round, and rolled back if the
    update does not count. It takes what `Context.state` takes."""
    note: bytes
    """What this stage's `brief` wrote to this client."""
    memory: dict[str, Any] = field(default_factory=dict)
    """Shared by `answer`, `training` and `send` for this client and round, and never saved."""
    workload: Workload = field(default=cast(Workload, None))
    """The turn's task, data and config. All stages of a turn share it."""
    result: TrainResult | None = None
    """What the trainer returned. It is set before `training` is left."""
    retrain: Callable[[Around, dict[str, Any]], TrainResult] = _only_in_send
    """In `send`, `retrain(around, state)` runs the trainer again from the global weights, inside
    `around` and no stage's `training`, with `state` as `Context.state`. The update is unchanged."""
    evaluate: Callable[[], TestResult] = _only_in_send
    """In `send`, `evaluate()` runs the tester with the round's starting weights on the client's
    training data."""


@dataclass(slots=True, kw_only=True)
class ServerContext:
    """What a stage's server hooks are told, and what they may do."""

    round: int
    """The round's number. In `start` it is the last completed round, or 0."""
    seed: int
    """The federation's seed."""
    layout: Layout
    """The model's tensors, as in `ReceiveContext.layout`."""
    weights: Weights
    """The global weights that this round started from; in `publish`, the new ones. Read only."""
    population: int
    """How many clients the federation has."""
    extras: Specs = field(default_factory=dict)
    """What all the other stages declare as extras."""
    store: EventStore
    """The run's log, to query."""
    state: dict[str, Any]
    """This stage's own tensors and plain values. They are saved with each round, and rolled back if
    the round is aborted."""
    log: Callable[[str, float], None]
    """`log(name, value)` adds a value to this round's "train" metrics."""
    record: Callable[[Event], None]
    """`record(event)` appends an event to the log, and returns only when it is durable."""
    ask: Callable[[Mapping[ClientId, bytes]], dict[ClientId, bytes]]
    """`ask({client: message})` sends each message to this stage's `answer` at that client, and
    returns the replies by client. A client that fails gives none."""
    generator: torch.Generator = field(default_factory=torch.Generator)
    """A generator that is seeded for this stage and round. Take random numbers from it, and never
    from the global generators, which are the host's."""
    clients: Roster = field(default_factory=lambda: Roster(()))
    """The names of all the federation's clients as of this round. A host may change them between
    rounds."""
    warn: Callable[[str, str], None] = lambda code, message: None
    """`warn(code, message)` raises one of the run's warnings, once for each code."""


class Capability(Flag):
    """What a stage does beyond the server's own step.

    The engine plans a run by these flags: it chooses fast paths with them, and refuses mixes that
    would be unsound. Combine them with `|` in `Stage.capabilities`.
    """

    NONE = 0
    """It has only hooks that need no flag, such as `start`, `combine`, `step` and `publish`."""
    ANNOUNCES = auto()
    """It has `announce`, so a round cannot begin until the last one is committed."""
    WRAPS_TRAINING = auto()
    """It has `training`, so clients train one by one."""
    WRAPS_TESTING = auto()
    """It has `testing`."""
    SENDS = auto()
    """It has `send`, so clients upload differences rather than weights."""
    RECEIVES = auto()
    """It has `receive`, which needs single updates. In a strategy, that rules out `CentralDP` and
    `SecureAggregation`."""
    ADDS_EXTRAS = auto()
    """It has `extras`, which no robust rule checks and no privacy noise covers."""
    BRIEFS = auto()
    """It has `brief`, so a round cannot begin until the last one is committed."""
    ANSWERS = auto()
    """It has `answer`."""
    NOISES = auto()
    """It adds privacy noise at the client, so a site lets no error text leave."""
    NEEDS_SUM = auto()
    """Its `step` needs the weighted sum of the updates, which rules out a robust rule."""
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
"""The flag that each hook needs."""


class Stage(Struct, frozen=True, kw_only=True):
    """One step of an algorithm. Subclass it, with settings as fields, and override some hooks.

    A stage is a frozen `msgspec.Struct`. It is copied to workers and rebuilt at sites from its
    fields, so they should be plain values. Whatever changes belongs in `ServerContext.state` or
    `ClientContext.state`. Every hook has a default that does nothing, and they stand here in the
    order in which they run.

    An exception in a client hook fails that client's turn, and `InvalidUpdate` rejects its update;
    the round goes on in both cases. `RoundAborted` from `announce`, `brief`, `combine` or `step`
    keeps the old model, and puts every stage's state back to where the round found it. Any other
    exception in those hooks, `start` or `publish` fails the run.

    A method that has a hook's arguments and nearly its name, such as `recieve`, causes the warning
    "misspelt-hook". A stage is stored and sent under its class's name; see
    [`identifier`][fedcore.formats.identifier] before you rename one.

    ```python
    from fedcore.ports.stage import Stage


    class Damped(Stage, frozen=True):
        factor: float = 0.5

        def step(self, delta, total, server):
            return {name: change * self.factor for name, change in delta.items()}
    ```
    """

    capabilities: ClassVar[Capability] = Capability.NONE
    """The flags that this class adds to those of its bases. A class that declares none gets the
    flags of the hooks that it defines. One that declares some must cover all its hooks, or the
    federation is refused."""

    def stays_local(self, name: str, model: nn.Module) -> bool:
        """Say whether the model's tensor of this name is left out of all updates.

        It is asked for each tensor when the federation is built. A local tensor is never sent or
        averaged, and every call of the trainer or the tester finds it at its starting value. To
        give each client its own, save it in `visit.state` in `training`, and load it there and in
        `testing`.
        """
        return False

    def local_tensors(self, names: Iterable[str], model: nn.Module) -> set[str]:
        """Choose the local tensors among `names`. By default it asks `stays_local` for each.

        This is the method that the engine calls. Override it if the answer needs a look at the
        whole model, which would be slow to repeat for each name.
        """
        return {name for name in names if self.stays_local(name, model)}

    def settings(self) -> dict[str, Any]:
        """Give the values that are logged of this stage: by default, its fields.

        A run resumes only if they are the same as when it began. Leave out secrets, and whatever
        may change at a resume.
        """
        return {name: getattr(self, name) for name in self.__struct_fields__}

    def start(self, server: ServerContext) -> None:
        """Check the run on the server, before its first round and again at each resume.

        Raise `InvalidInput` to refuse it, or call `server.warn`. `server.state` holds what the last
        completed round saved. No round is under way, so `server.log` and `server.ask` have no
        effect.
        """

    def extras(self, layout: Layout) -> Specs:
        """Declare the tensors that travel beside the delta, as a `TensorSpec` for each name.

        `send` must put exactly these into every update's `extras`, and an update that lacks one, or
        has a value that is not finite, is rejected. Their plain sum reaches `combine` and `step` as
        `total.extras`. All stages share that dict, so prefix the names. It is called often, on both
        sides, and must always give the same answer.

        Extras are neither compressed nor clipped, so robust rules and differential privacy refuse a
        strategy that has any. Secure aggregation masks them with the update.
        """
        return {}

    def announce(self, server: ServerContext) -> Weights:
        """Give tensors that go to every client of the round with the weights.

        It runs on the server once the cohort is chosen. `training`, `send` and `receive` find them
        as `announced`; tests do not get them. Clients may still be reading them later in the round,
        so replace them rather than change them in place.
        """
        return {}

    def training(self, visit: ClientContext) -> AbstractContextManager[None]:
        """Give a context manager that is entered around the trainer, at the client.

        The first stage's is the outermost. On entry, `visit.model` has the global weights, and you
        may load local tensors, install hooks or replace `visit.workload.data`. On exit,
        `visit.result` is what the trainer returned, and what you change in the model still becomes
        part of the update. To change gradients, return
        [`adding_to_gradients`][fedcore.strategies.steps.adding_to_gradients].
        """
        return nullcontext()

    def send(self, update: Update, visit: ClientContext) -> Update:
        """Change a client's update before it leaves the client, and return it.

        It gets what the stage before it returned. Change `update.delta` in place, or return a copy
        with other `delta` or `extras`. If the delta then no longer has the model's names, shapes
        and dtypes, `receive` must restore them. `visit.result`, `visit.evaluate` and
        `visit.retrain` are available here. Raise `InvalidUpdate` to withhold the update.
        """
        return update

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        """Decode or reweigh one update on the server's side, and return it.

        The last stage goes first. The update may come from a faulty site, so check what you decode;
        any exception rejects the update. After all stages, the engine checks names, shapes, dtypes
        and that all values are finite. This is the only hook that may change `update.weight`.

        In a simulation it runs in the worker that trained the client, so it has no server state:
        `announce` what it needs. Under secure aggregation it is not called.
        """
        return update

    def combine(self, total: Total, server: ServerContext) -> Total:
        """Change the sum of the round's updates on the server, and return it.

        The last stage goes first, so a strategy's stage sees the sum after it has been unmasked and
        noised. The engine then divides `total.delta` by `total.weight`. If the strategy has an
        aggregator, `total.delta` is empty. It is not called in a round that misses its quorum.
        """
        return total

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        """Turn the round's mean delta into the change to make, on the server.

        `delta` is the mean, the aggregator's result, or what the stage before returned. It holds
        parameters and float buffers, and may be changed in place; clone what you keep in
        `server.state`. Read `total` for its weight, clients and extras only, since its `delta` may
        have been overwritten.

        Return tensors of the same names, shapes and dtypes. The engine adds them to the weights,
        those of parameters times the strategy's `server_lr`. If a weight would not be finite, the
        round is aborted.
        """
        return delta

    def publish(self, weights: Weights, server: ServerContext) -> Weights:
        """Give the weights to test, checkpoint and return, once the round has moved the model.

        `weights` are the new global ones, or what the stage before returned, and are read only.
        Clients go on training from the global weights, whatever you return. It is not called in an
        aborted round. The result may still be under test during the next round, so make new tensors
        each time.
        """
        return weights

    def testing(self, visit: ClientContext) -> AbstractContextManager[None]:
        """Give a context manager that is entered around the tester.

        On entry `visit.model` has the published weights, and you may load the client's own from
        `visit.state`. Changes to that state are not saved. It also wraps the central test, where
        `visit.context.client` is None and the state is empty.
        """
        return nullcontext()


class InteractiveStage(Stage, frozen=True, kw_only=True):
    """A stage that also exchanges messages with single clients, as secure aggregation does.

    It cannot run with `FedBuff(real_time=True)` if it has `brief`, which needs a round's clients
    before the round begins.
    """

    seals: ClassVar[bool] = False
    """Whether `send` masks the whole update into `extras`, and `combine` rebuilds the sum. No other
    stage's `receive` is then called."""

    def sealed(self, layout: Layout, others: Specs) -> Specs:
        """For a stage that `seals`, declare all the tensors of a masked update.

        It replaces the checks of `extras`. `others` are the extras that the other stages declare.
        """
        return self.extras(layout)

    def brief(
        self, cohort: Sequence[ClientId], server: ServerContext
    ) -> Mapping[ClientId, bytes] | None:
        """Write a message to each client that may train, on the server, after `announce`.

        The client finds it as `visit.note`. A client that is left out of the mapping is dropped
        from the round; None keeps them all and sends nothing. `server.ask` may be used here to hear
        from the clients first.
        """
        return None

    def answer(self, message: bytes, client: ClientId, memory: dict[str, Any]) -> bytes:
        """Reply, at a client, to a message that this stage sent with `server.ask`.

        `memory` is the client's `ClientContext.memory` for this round. An exception means no reply.
        Across sites, neither side should trust the other's bytes.
        """
        return b""


@runtime_checkable
class AnswersFromWorkload(Protocol):
    """An interactive stage whose replies depend on the client's task and data."""

    def answer_from(self, message: bytes, workload: Workload) -> bytes:
        """Reply to `server.ask`. It is called in place of `answer`, and has no memory."""


def capabilities_of(*stages: Stage) -> Capability:
    """Give all the flags that any of these stages has."""
    found = Capability.NONE
    for kind in {base for stage in stages for base in type(stage).__mro__} - {InteractiveStage}:
        if isinstance(declared := vars(kind).get("capabilities"), Capability):
            found |= declared
        else:
            for hook in CAPABILITY_OF_HOOK.keys() & vars(kind):
                found |= CAPABILITY_OF_HOOK[hook]
    return found


def masking_stage(stages: Sequence[Stage]) -> InteractiveStage | None:
    """Find the stage that `seals`, if there is one."""
    return next((each for each in cast(Sequence[InteractiveStage], stages) if each.seals), None)


def overrides(stage: Stage, hook: str) -> bool:
    """Say whether the stage's class has its own version of this hook."""
    return getattr(type(stage), hook) is not getattr(Stage, hook)


def extras_of(stages: Sequence[Stage], layout: Layout, *, but: Stage | None = None) -> Specs:
    """Gather the extras that all stages declare, except those of `but`."""
    return {n: spec for s in stages if s is not but for n, spec in s.extras(layout).items()}
