"""The facts of a run. Events are small, frozen and in the past tense; tensors never ride here."""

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
    """The base of all events. Subclass it to publish your own; the run fills in these fields."""

    provisional: ClassVar[bool] = False
    """Whether the event is void if its round is abandoned."""

    seq: int = 0
    """The event's place in the log, from 1."""
    time: float = 0.0
    """Seconds since the Unix epoch."""
    round: int = 0
    """The round under way, or else the last one completed."""


class _OfAttempt(Event, frozen=True, kw_only=True):
    provisional: ClassVar[bool] = True


@identifier("RunStarted")
class RunStarted(Event, frozen=True):
    """A run began, or, if `round` is above 0, went on from that round."""

    rounds: int | None
    """None if it goes on until it is stopped."""
    clients: int
    seed: int
    layout: Layout
    strategy: dict[str, Any]
    """The settings that a resumed run must share, by dotted name."""
    context: dict[str, Any] = {}
    """What the platform says of the job and the machine."""
    framework: str = "pytorch"
    fingerprint: dict[str, str] = {}
    """The code, the data and the settings in short, in a run that has a folder."""


@identifier("RoundStarted")
class RoundStarted(_OfAttempt, frozen=True):
    cohort: int
    """How many clients were asked to train."""
    racing: bool = False
    """Their order of arrival decides who counts."""


@identifier("MethodChosen")
class MethodChosen(_OfAttempt, frozen=True):
    """`LocalSGD(fast=True)` chose how some of the round's clients train. Each way comes once."""

    method: str
    """In groups or one by one, and why."""
    client: ClientId
    """The first that trained in this way."""


@identifier("UpdateAccepted")
class UpdateAccepted(_OfAttempt, frozen=True):
    """A round's updates are logged in the order in which they are summed."""

    client: ClientId
    bytes: int
    """As sent; the raw size where nothing is encoded."""
    examples: int = 0
    started: float = 0.0
    seconds: float = 0.0
    worker: int = 0
    staleness: int = 0
    """How many rounds older than the newest its starting weights were."""


@identifier("UpdateRejected")
class UpdateRejected(_OfAttempt, frozen=True):
    client: ClientId
    reason: str


@identifier("ClientFailed")
class ClientFailed(_OfAttempt, frozen=True):
    client: ClientId
    error: str
    """The traceback, or what became of the client's process."""
    split: Split = "train"


@identifier("MetricRecorded")
class MetricRecorded(_OfAttempt, frozen=True):
    """One client's value, or the server's if `client` is None."""

    name: str
    value: float
    weight: float = 1.0
    split: Split = "train"
    client: ClientId | None = None
    progress: bool = False
    """It came from `Context.log`, and is no part of the round's merged metrics."""


@identifier("RoundCompleted")
class RoundCompleted(_OfAttempt, frozen=True):
    """The round is durable."""

    metrics: Metrics
    accepted: int = 0
    skipped: str | None = None
    """Why the round kept the old model, if it did."""
    elapsed: float = 0.0
    """Seconds spent on the completed rounds so far, without the time between restarts."""
    digest: str = ""
    """Of the round's weights, in a run that has a folder."""


@identifier("ModelTested")
class ModelTested(_OfAttempt, frozen=True):
    """A test outside a round: the baseline, or the final model after a round that had none."""

    metrics: Metrics


@identifier("RoundTimed")
class RoundTimed(_OfAttempt, frozen=True):
    phases: dict[str, float]
    """Seconds in each phase, in the order they ran."""


@identifier("CheckpointSaved")
class CheckpointSaved(_OfAttempt, frozen=True):
    """The weights of `round` were saved."""

    bytes: int
    path: str | None = None
    """Relative to the run folder if it lies inside; None in a run without a folder."""
    default: str = ""
    """The default policy that saved it, if the user passed none."""


@identifier("CheckpointDeleted")
class CheckpointDeleted(Event, frozen=True):
    """The checkpoint of `round` was deleted."""


@identifier("SettingChanged")
class SettingChanged(_OfAttempt, frozen=True):
    """A schedule gave a setting the value that it has from this round on."""

    name: str
    value: float


@identifier("RunConfigured")
class RunConfigured(Event, frozen=True):
    """The host changed settings."""

    first_round: int
    settings: dict[str, Any]
    """Any of "cohort", "server_lr" and "rounds"."""
    config: dict[str, Any] = {}
    replaces: dict[str, str] = {}
    """A digest of what the program had passed for each. A start that passes another value wins."""
    tuples: list[list[Any]] = []
    """The keys and indices that lead to each tuple in `config`, where it stands as a list."""


@identifier("ClientsAdded")
class ClientsAdded(Event, frozen=True):
    first_round: int
    clients: list[ClientId]
    fingerprint: dict[str, str] = {}
    """The entries of `RunStarted.fingerprint` about the clients, as they are from now on."""


@identifier("ClientsRemoved")
class ClientsRemoved(Event, frozen=True):
    first_round: int
    clients: list[ClientId]
    fingerprint: dict[str, str] = {}


@identifier("RunPaused")
class RunPaused(Event, frozen=True):
    """No round begins until the run is resumed, or is started again."""


@identifier("RunResumed")
class RunResumed(Event, frozen=True):
    pass


@identifier("RunForked")
class RunForked(Event, frozen=True):
    """The rounds up to `round`, and their events, are those of another run."""

    parent: str
    """Where its folder was."""
    parent_id: str
    without: list[ClientId] = []
    """The clients that never answer from here on."""
    salt: str = ""
    """It makes the noise of a privacy key differ from the parent's."""


@identifier("PrivacySpent")
class PrivacySpent(Event, frozen=True):
    """The whole privacy loss so far. It stays charged even if its round is abandoned."""

    epsilon: float
    delta: float
    details: dict[str, Any] = {}
    """What the mechanism needs to account for this charge again after a restart."""


@identifier("AttemptAbandoned")
class AttemptAbandoned(Event, frozen=True):
    """Recovery voided the work after `round`."""


@identifier("StateDamaged")
class StateDamaged(Event, frozen=True):
    """The saved state of `round` failed its check, so recovery went further back."""

    problem: str


@identifier("SubscriberFailed")
class SubscriberFailed(Event, frozen=True):
    """A subscriber, the platform or the storage mirror raised; training went on."""

    subscriber: str
    error: str


@identifier("WarningRaised")
class WarningRaised(Event, frozen=True):
    """Something was dropped, ignored or could not be honoured. It comes once for each cause."""

    code: str
    """A stable word, such as "zero-update"."""
    message: str
    """The cause and the fix."""
    subject: str = ""
    """What tells it from other causes with the same code."""


@identifier("RunFinished")
class RunFinished(Event, frozen=True):
    reason: str
    """One of "completed", "stopped" and "failed", or the words of the policy that ended the run."""
    error: str | None = None


@identifier("EventsLost")
class EventsLost(Event, frozen=True):
    """A live subscriber fell behind. This notice goes to it alone and is not logged."""

    count: int


class UnknownEvent(Event, frozen=True):
    """A logged event whose class is not defined in this process."""

    kind: str
    fields: dict[str, Any]


def kind_of(event: Event) -> str:
    return event.kind if isinstance(event, UnknownEvent) else identifier_of(type(event))


def as_dict(event: Event) -> dict[str, Any]:
    """The event as plain values, with its identifier under "kind"."""
    head = {"kind": kind_of(event), "seq": event.seq, "time": event.time, "round": event.round}
    fields = event.fields if isinstance(event, UnknownEvent) else to_builtins(event)
    return {**head, **fields, **head}
