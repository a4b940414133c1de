"""The events that a run logs and streams.

Every fact of a run is a small frozen struct of plain values, never of tensors. A round logs
`RoundStarted`, then each client's outcome and metrics, then the tests' metrics, `RoundCompleted`,
any checkpoints, and `RoundTimed`.

`events.as_dict(event)` gives an event as plain values, with the name of its kind under "kind".
"""

from typing import Any, ClassVar

from msgspec import Struct, to_builtins

from fedcore.clients import ClientId
from fedcore.formats import identifier, identifier_of
from fedcore.metrics import Metrics, Split
from fedcore.weights import Layout

__all__ = [
    "AttemptAbandoned",
    "CheckpointDeleted",
    "CheckpointSaved",
    "ClientFailed",
    "ClientsAdded",
    "ClientsRemoved",
    "Event",
    "EventsLost",
    "MethodChosen",
    "MetricRecorded",
    "ModelTested",
    "PrivacySpent",
    "RoundCompleted",
    "RoundStarted",
    "RoundTimed",
    "RunConfigured",
    "RunFinished",
    "RunForked",
    "RunPaused",
    "RunResumed",
    "RunStarted",
    "SettingChanged",
    "StateDamaged",
    "SubscriberFailed",
    "UnknownEvent",
    "UpdateAccepted",
    "UpdateRejected",
    "WarningRaised",
]


class Event(Struct, frozen=True, kw_only=True):
    """The base of all events.

    To log a fact of your own, subclass it and pass an instance to
    [`Run.publish`][fedcore.Run.publish]. The run fills in `seq`, `time` and `round`.
    """

    provisional: ClassVar[bool] = False
    """Whether recovery voids events of this kind when their round was not completed."""

    seq: int = 0
    """The event's place in the log, from 1."""
    time: float = 0.0
    """Seconds since the Unix epoch."""
    round: int = 0
    """The round under way, or else the last one completed."""


class _OfAttempt(Event, frozen=True, kw_only=True):
    """An event of one attempt at a round. A crash before the round's commit voids it."""

    provisional: ClassVar[bool] = True


@identifier("RunStarted")
class RunStarted(Event, frozen=True):
    """The first event of each start of a run. If `round` is above 0, it resumes after that
    round."""

    rounds: int | None
    """The last round, or None if the run goes on until it is stopped."""
    clients: int
    """How many clients can be drawn to train."""
    seed: int
    layout: Layout
    """The name, shape, dtype and role of each tensor that is federated."""
    strategy: dict[str, Any]
    """The algorithm's settings by dotted name. A later start must have the same."""
    context: dict[str, Any] = {}
    """What the platform says of the job and the machine, such as the host and library versions."""
    framework: str = "pytorch"
    """The library that the task trains with."""
    fingerprint: dict[str, str] = {}
    """Digests of the code, the data and the settings, in a run that has a folder."""


@identifier("RoundStarted")
class RoundStarted(_OfAttempt, frozen=True):
    """A round has chosen its cohort."""

    cohort: int
    """How many clients were asked to train."""
    racing: bool = False
    """Whether the order of arrival decides who counts, as under `round_deadline` or
    `over_select`."""
    retired: tuple[ClientId, ...] = ()
    """The sites that were left out of the draw, because they had retired or declined."""


@identifier("MethodChosen")
class MethodChosen(_OfAttempt, frozen=True):
    """`LocalSGD(fast=True)` chose how to train some clients. A round logs each method once."""

    method: str
    """Whether they train in groups or one by one, and why."""
    client: ClientId
    """The round's first client that trained in this way."""


@identifier("UpdateAccepted")
class UpdateAccepted(_OfAttempt, frozen=True):
    """A client's update passed its checks. A round logs these in the order in which it sums
    them."""

    client: ClientId
    bytes: int
    """The update's size as it was sent, or its raw size where nothing is encoded."""
    examples: int = 0
    """The count of examples that the update is weighted by."""
    started: float = 0.0
    """When the turn began, in seconds since the Unix epoch."""
    seconds: float = 0.0
    """How long the turn took."""
    worker: int = 0
    """The number of the worker that ran it."""
    staleness: int = 0
    """By how many rounds the weights that it started from were out of date."""


@identifier("UpdateRejected")
class UpdateRejected(_OfAttempt, frozen=True):
    """A client's update was left out of the round, because it was malformed, late or not needed."""

    client: ClientId
    reason: str
    """Why, in words."""


@identifier("ClientFailed")
class ClientFailed(_OfAttempt, frozen=True):
    """A client's trainer or tester raised, timed out or lost its worker, or its site was absent."""

    client: ClientId
    error: str
    """The traceback, or what became of the client's process."""
    split: Split = "train"
    """`"train"` if it lost its turn, and `"test"` if only its test failed."""


@identifier("MetricRecorded")
class MetricRecorded(_OfAttempt, frozen=True):
    """A client reported one value of a metric, or the server did if `client` is None."""

    name: str
    value: float
    weight: float = 1.0
    """The value's weight in the round's mean, which is usually a count of examples."""
    split: Split = "train"
    client: ClientId | None = None
    progress: bool = False
    """True if it came from `Context.log`, and so is no part of the round's merged metrics."""


@identifier("RoundCompleted")
class RoundCompleted(_OfAttempt, frozen=True):
    """A round was committed, so a crash can no longer lose it."""

    metrics: Metrics
    """The merged values, as `metrics[split][name]`."""
    accepted: int = 0
    """How many updates were accepted."""
    skipped: str | None = None
    """Why the round kept the old model, if it did."""
    elapsed: float = 0.0
    """Seconds spent on the completed rounds so far, without the time between restarts."""
    digest: str = ""
    """The XXH3-128 digest of the round's weights, in a run that has a folder."""


@identifier("ModelTested")
class ModelTested(_OfAttempt, frozen=True):
    """A model was tested outside a round.

    This is the baseline, at round 0, or the final model after a round that had no test. Its values
    are in no `series` of the store.
    """

    metrics: Metrics
    """The merged values, as `metrics[split][name]`."""


@identifier("RoundTimed")
class RoundTimed(_OfAttempt, frozen=True):
    """How long a round's phases took. It is logged once the round's checkpoints are saved."""

    phases: dict[str, float]
    """Seconds in `sample`, `train`, `aggregate`, `test`, `commit` and `checkpoint`, in that
    order."""


@identifier("CheckpointSaved")
class CheckpointSaved(_OfAttempt, frozen=True):
    """The weights of `round` were saved as a checkpoint."""

    bytes: int
    """The checkpoint's size."""
    path: str | None = None
    """The file, relative to the run folder if it lies inside. None in a run without a folder."""
    default: str = ""
    """The name of the default strategy that saved it, or empty if the user chose the strategy."""


@identifier("CheckpointDeleted")
class CheckpointDeleted(Event, frozen=True):
    """The checkpoint of `round` was deleted."""


@identifier("SettingChanged")
class SettingChanged(_OfAttempt, frozen=True):
    """A schedule changed a setting, from this round on."""

    name: str
    """A key of `config`, `"server_lr"` or `"cohort"`."""
    value: float


@identifier("RunConfigured")
class RunConfigured(Event, frozen=True):
    """The host changed settings with [`Run.configure`][fedcore.Run.configure]."""

    first_round: int
    """The first round that has them."""
    settings: dict[str, Any]
    """The new values of any of `"cohort"`, `"server_lr"` and `"rounds"`."""
    config: dict[str, Any] = {}
    """The keys of `config` that changed, with their new values."""
    replaces: dict[str, str] = {}
    """A digest of each value that the federation was built with. If a later start is built with
    another, that one holds instead of the command's."""
    tuples: list[list[Any]] = []
    """The path of keys and indices to each tuple in `config`, which the log stores as a list."""


@identifier("ClientsAdded")
class ClientsAdded(Event, frozen=True):
    """The host added clients with [`Run.add_clients`][fedcore.Run.add_clients]."""

    first_round: int
    """The first round that may draw them."""
    clients: list[ClientId]
    fingerprint: dict[str, str] = {}
    """The entries of `RunStarted.fingerprint` about the clients, as they are from now on."""


@identifier("ClientsRemoved")
class ClientsRemoved(Event, frozen=True):
    """The host removed clients with [`Run.remove_clients`][fedcore.Run.remove_clients]."""

    first_round: int
    """The first round without them."""
    clients: list[ClientId]
    fingerprint: dict[str, str] = {}
    """As in `ClientsAdded`."""


@identifier("RunPaused")
class RunPaused(Event, frozen=True):
    """The host paused the run. No round begins until it is resumed, or is started again."""


@identifier("RunResumed")
class RunResumed(Event, frozen=True):
    """The host ended a pause. A start on an existing folder logs `RunStarted` instead."""


@identifier("RunForked")
class RunForked(Event, frozen=True):
    """This run is a fork: the rounds up to `round`, and their events, were copied from its
    parent."""

    parent: str
    """Where the parent's folder was."""
    parent_id: str
    """The parent's [`run_id`][fedcore.stores.run_id]."""
    without: list[ClientId] = []
    """The clients that never answer from here on."""
    salt: str = ""
    """Random text that makes the noise from a privacy key differ from the parent's."""


@identifier("PrivacySpent")
class PrivacySpent(Event, frozen=True):
    """A privacy mechanism charged a round. `epsilon` and `delta` are the whole loss so far.

    The charge stands even if a crash voids its round.
    """

    epsilon: float
    delta: float
    details: dict[str, Any] = {}
    """What the mechanism needs to account for this charge again after a restart."""


@identifier("AttemptAbandoned")
class AttemptAbandoned(Event, frozen=True):
    """A start found unfinished work after `round` and voided it. Queries leave those events out."""


@identifier("StateDamaged")
class StateDamaged(Event, frozen=True):
    """The saved state of `round` failed its check at a start, so the run resumed a round
    earlier."""

    problem: str
    """Which file or client state is damaged."""


@identifier("SubscriberFailed")
class SubscriberFailed(Event, frozen=True):
    """A subscriber, the platform or the remote storage raised an exception. Training went on."""

    subscriber: str
    """The name of its function or class."""
    error: str
    """The traceback."""


@identifier("WarningRaised")
class WarningRaised(Event, frozen=True):
    """The run dropped, ignored or could not honour something. It logs each cause once."""

    code: str
    """A stable word, such as "zero-update"."""
    message: str
    """The cause and the fix."""
    subject: str = ""
    """What tells this cause from others with the same code, such as a metric's name."""


@identifier("RunFinished")
class RunFinished(Event, frozen=True):
    """A start of the run ended. A process that is killed logs none."""

    reason: str
    """`"completed"`, `"stopped"`, `"failed"`, or the words of the rule that ended the run."""
    error: str | None = None
    """The exception's type and message, if the run failed."""


@identifier("EventsLost")
class EventsLost(Event, frozen=True):
    """A live stream fell behind and skipped `count` events. Only it gets this, and it is not
    logged."""

    count: int


class UnknownEvent(Event, frozen=True):
    """Stands for a logged event whose class is not defined in this process."""

    kind: str
    """The name under which it was logged."""
    fields: dict[str, Any]
    """Its own fields, as plain values."""


def kind_of(event: Event) -> str:
    """The name under which an event is logged."""
    return event.kind if isinstance(event, UnknownEvent) else identifier_of(type(event))


def as_dict(event: Event) -> dict[str, Any]:
    """The event as plain values, with its identifier under "kind"."""
    head = {"kind": kind_of(event), "seq": event.seq, "time": event.time, "round": event.round}
    fields = event.fields if isinstance(event, UnknownEvent) else to_builtins(event)
    return {**head, **fields, **head}
