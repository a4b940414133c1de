"""How much the coordinator takes from a caller."""

from msgspec import Struct

from fedcore.metrics import MAX_METRICS
from fedcore.ports.executor import ProtocolConfig
from fedcore.settings import number, whole_number
from fedcore.weights import Specs

SMALLEST_BODY = 1 << 16


class Limits(Struct, frozen=True, kw_only=True):
    """How much a coordinator accepts from one caller, so that none uses up its memory or disk.

    A site sends a request again after HTTP status 408 or 429. An update that is over a limit is
    logged as `UpdateRejected`, and costs the run only that update.
    """

    body: int = 1 << 20
    """Bytes in one request (413 beyond it). Uploads come in pieces of this size, which nginx allows
    by default. Raise it on a fast link with a long round trip."""
    update: int | None = None
    """Bytes of tensors in one update, encoded or decoded (413). `None` allows four times the model
    in float32."""
    report: int = 4 << 20
    """Bytes of all else in one update, such as metrics and an error's text (422)."""
    metrics: int = MAX_METRICS + 1
    """Metrics for each split of one update, including the loss (422)."""
    progress: int = 100_000
    """Calls of `Context.log` that are kept of one turn. Later ones are dropped."""
    requests: int = 8
    """Requests that one site may have under way at once (429)."""
    watchers: int = 64
    """Requests under way at once with the watch token (429)."""
    rate: float = 500.0
    """Requests a second, for each token (429)."""
    sockets: int = 10_000
    """Open connections of all callers together (429). Only `serve` can count them. A site keeps two
    or three, so a large federation needs a higher `ulimit -n`."""
    stall: float = 30.0
    """Seconds that a request or a download may go without moving a byte (408, or the connection is
    closed)."""

    def __post_init__(self) -> None:
        least = {"body": SMALLEST_BODY, "requests": 3, "progress": 0}
        for name in ("body", "report", "metrics", "progress", "requests", "watchers", "sockets"):
            whole_number(f"Limits.{name}", getattr(self, name), at_least=least.get(name, 1))
        if self.update is not None:
            whole_number("Limits.update", self.update, at_least=1)
        number("Limits.rate", self.rate, at_least=1)
        number("Limits.stall", self.stall, above=0)

    def update_bytes(self, terms: ProtocolConfig) -> int:
        """The value of `update` for a run with this model and these stages."""
        if self.update is not None:
            return self.update
        extras = (stage.extras(terms.layout) for stage in terms.stages)
        return room_for(terms.layout.tensors) + sum(map(room_for, extras))


def room_for(specs: Specs) -> int:
    """Bytes enough for any form of these tensors, such as values beside 64-bit indices."""
    sizes = (spec.widened().zeros("meta").nbytes for spec in specs.values())
    return sum(4 * size + 4096 for size in sizes) + (1 << 16)
