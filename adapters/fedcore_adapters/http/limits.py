"""How much the coordinator takes from a caller."""

from msgspec import Struct

from fedcore.metrics import MAX_METRICS
from fedcore.ports.executor import ProtocolConfig
from fedcore.settings import number, whole_number
from fedcore.weights import Specs

SMALLEST_BODY = 1 << 16


class Limits(Struct, frozen=True, kw_only=True):
    body: int = 1 << 20
    """Bytes in one request. Uploads come in pieces of this size, which nginx allows by default."""
    update: int | None = None
    """Bytes of tensors in one update, encoded or decoded. None follows the model's size."""
    report: int = 4 << 20
    """Bytes of all else in one update: metrics, an error's text, a stage's reply."""
    metrics: int = MAX_METRICS + 1
    """Metrics for each split of one update, with the loss."""
    progress: int = 100_000
    """Calls of `Context.log` that are kept of one turn."""
    requests: int = 8
    """Requests under way at once, for each site."""
    watchers: int = 64
    """Requests under way at once with the watch token."""
    rate: float = 500.0
    """Requests a second, for each token."""
    sockets: int = 10_000
    """Open connections of all callers together. Only `serve` can count them."""
    stall: float = 30.0
    """Seconds that a request or a download may go without moving a byte."""

    def __post_init__(self) -> None:
        least = {"body": SMALLEST_BODY, "requests": 3, "progress": 0}
        for name in ("body", "report", "metrics", "progress", "requests", "watchers", "sockets"):
            whole_number(f"Limits.{name}", getattr(self, name), at_least=least.get(name, 1))
        if self.update is not None:
            whole_number("Limits.update", self.update, at_least=1)
        number("Limits.rate", self.rate, at_least=1)
        number("Limits.stall", self.stall, above=0)

    def update_bytes(self, terms: ProtocolConfig) -> int:
        if self.update is not None:
            return self.update
        extras = (stage.extras(terms.layout) for stage in terms.stages)
        return room_for(terms.layout.tensors) + sum(map(room_for, extras))


def room_for(specs: Specs) -> int:
    """Bytes enough for any form of these tensors, such as values beside 64-bit indices."""
    sizes = (spec.widened().zeros("meta").nbytes for spec in specs.values())
    return sum(4 * size + 4096 for size in sizes) + (1 << 16)
