"""How a task goes through a client's rows, for a privacy mechanism that must pay beforehand."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct


class Batching(Struct, frozen=True, kw_only=True):
    """The batches of one turn."""

    batch_size: int
    """For data that is not a `DataLoader` already."""
    epochs: int = 1
    """How many passes over the rows a turn makes."""
    steps: int | None = None
    """If set, a turn takes this many steps, whatever `epochs` is."""
    collate: Callable[[list[Any]], Any] | None = None
    """What makes a batch from a list of rows; None is torch's default."""


@runtime_checkable
class DeclaresBatching(Protocol):
    """A task that knows its batches before it trains."""

    def batching(self, config: Mapping[str, Any]) -> Batching:
        """Describe the batches of a turn that has this `config`."""
