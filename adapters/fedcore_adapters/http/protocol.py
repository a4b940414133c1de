"""The messages between a site and the coordinator. The site makes every request.

    POST v1/terms           Poll -> RunInfo | Wait | RunEnded; held open until there is a run
    POST v1/join            Join; replaces any earlier process of the site
    POST v1/poll            Poll -> SiteAssignment | Wait | Cancel | RunEnded; also the heartbeat
    GET  v1/tensors/NAME    the codec's bytes, against ?base=NAME; resumes by Range and If-Range
    POST v1/orders/ID/log   ProgressBatch
    PUT  v1/orders/ID       ?upload=&offset=&size=, one piece -> how many bytes have arrived
    POST v1/leave

Bodies are MessagePack, and `payloads` describes an upload. Each request has the site's bearer
token, and no message names a site, so no site can act for another. Every request may be repeated
without harm: an assignment has a random id, and is settled once.

Weights go down as differences from the last ones that the site holds. A site that missed a round
gets them whole, and one that built the same starting model fetches nothing. Updates go up as
differences too. Client state stays at the site, and the coordinator holds a random key for it.

Tags and field names are the format, and class names are not. A new field needs a default with which
a peer that does not know the field behaves as before.
"""

from enum import IntEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from fedcore.clients import ClientId
from fedcore.metrics import MAX_NAME_LENGTH, Split
from fedcore.ports.jobs import Kind
from fedcore.weights import Layout

VERSION = 1
VERSION_HEADER = "fedcore-protocol"
"""On every answer, which tells the coordinator's refusals from a proxy's."""
PROCESS_HEADER = "fedcore-seat"
"""A random name for the process that calls."""
MEDIA_TYPE = "application/msgpack"

MAX_PROBLEM_LENGTH = 20_000
MAX_LOG_POINTS = 64
"""So many fit the smallest body, whatever their names."""

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Problem = Annotated[str, Meta(max_length=MAX_PROBLEM_LENGTH)]
Code = Annotated[str, Meta(pattern="^[a-z-]{1,40}$")]
Message = Annotated[str, Meta(max_length=2000)]
Count = Annotated[int, Meta(ge=0)]


class Status(IntEnum):
    MALFORMED = 400
    UNKNOWN_TOKEN = 401
    FORBIDDEN = 403
    NO_SUCH_ROUTE = 404
    TOO_SLOW = 408
    REPLACED = 409
    UNWANTED = 410
    """The assignment is settled or withdrawn."""
    TOO_LARGE = 413
    REJECTED = 422
    OTHER_PROTOCOL = 426
    JOIN_FIRST = 428
    TOO_MANY = 429


class RequestRejected(Exception):
    """A 4xx answer, on either end."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class StageSpec(Struct, frozen=True):
    """A stage with a client half: its identifier, and its fields as MessagePack."""

    module: str
    """With the name, it tells a built-in stage from a user's own."""
    name: str
    fields: bytes
    essential: tuple[str, ...] = ()
    """The fields that are not at their defaults, and so cannot be ignored."""


class SiteProtocolConfig(Struct, frozen=True, kw_only=True):
    seed: int
    rounds: int
    layout: Layout
    stages: tuple[StageSpec | None, ...]
    client_metrics: bool
    max_examples: int
    threads: Annotated[int, Meta(ge=1, le=4096)]
    client_timeout: float | None
    also_federate: tuple[str, ...] = ()
    dynamic_state: bool = False


class RunInfo(Struct, frozen=True, kw_only=True, tag="Offer"):
    session: str
    """New each time that the coordinator starts or resumes a run."""
    client: ClientId
    terms: SiteProtocolConfig
    heartbeat: float
    body: int
    """The most bytes that a request may carry."""
    takes_notices: bool = False
    """A report may have `unchanged` and `notices`."""
    takes_refusals: bool = False
    """`Join.refusal` settles the site's assignments. Otherwise the site must fail each one."""
    run: str = ""
    """The same across restarts of one run; empty if it has no folder."""
    description: dict[str, Any] = {}
    config: bytes = b""
    """As in the latest assignment. Each assignment has its own, and that one counts."""


class Join(Struct, frozen=True):
    session: Name
    objection: Problem | None = None
    """Why the site cannot take part. It is then not counted as present."""
    refusal: Literal["declined", "retired"] | None = None
    """The objection is final, so the site is not waited for. It may send this at any time. One
    that has retired goes on polling, for the final weights."""


class Poll(Struct, frozen=True):
    hold: Annotated[float, Meta(ge=0)]
    working: Name | None = None
    """The assignment that the site was given last."""
    standing: bool = False
    """It would rather wait than be refused, while a run for other sites is open."""


class SiteAssignment(Struct, frozen=True, kw_only=True, tag="Order"):
    """One assignment. `weights` and `announced` are names under v1/tensors."""

    id: str
    kind: Kind
    round: int
    staleness: int
    weights: str | None = None
    announced: str | None = None
    config: bytes = b""
    notes: dict[int, bytes] = {}
    state: bytes | None = None
    """Which of the states that the site keeps to start from."""
    remembers: bool = False
    """The stages' memory from earlier in this round is needed."""
    rounds: int = 0
    """The run's last round, if a host has changed it."""


class Wait(Struct, frozen=True, tag="Stay"):
    """Nothing has changed."""


class Cancel(Struct, frozen=True, tag="Drop"):
    """The assignment that the site works on is no longer wanted."""


class RunEnded(Struct, frozen=True, tag="End"):
    reason: str
    rounds: int = 0
    weights: str | None = None
    description: dict[str, Any] = {}
    """For a site that comes after the end, and so has had no `RunInfo`."""


Instruction = SiteAssignment | Wait | Cancel | RunEnded
ProgressPoint = tuple[Split, Name, float]


class ProgressBatch(Struct, frozen=True):
    """Calls of `Context.log`. `first` numbers them, so that a repeated request adds none."""

    first: Count
    points: Annotated[list[ProgressPoint], Meta(max_length=MAX_LOG_POINTS)]


class SiteReport(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A site's answer to an assignment. It names no client: the token does that."""

    status: Literal["done", "rejected", "failed"] = "done"
    problem: Problem = ""
    metrics: dict[str, dict[Name, float]] = {}
    examples: dict[Split, Count] = {}
    state: Annotated[bytes, Meta(max_length=32)] | None = None
    remembers: bool = False
    testable: bool = False
    reply: bytes = b""
    log: ProgressBatch | None = None
    dynamic: bytes | None = None
    unchanged: bool = False
    notices: Annotated[list[tuple[Code, Message, Name]], Meta(max_length=20)] = []
