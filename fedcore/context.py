"""What a trainer or a tester may know of the call that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """Passed to any parameter that is annotated `Context`."""

    client: str | int | None
    """The client's name; None in the central test."""
    round: int
    rounds: int
    """The run's last round; 2**62 in a run without end."""
    seed: int
    """A 32-bit seed for this client and round. The global generators already have it."""
    device: torch.device
    state: dict[str, Any] = field(default_factory=dict)
    """Tensors and plain values kept for this client. A tester's changes are not kept."""
    log: Callable[[str, Any], None] = lambda name, value: None
    """`log(name, value)` publishes live progress."""
