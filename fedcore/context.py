"""What a trainer or a tester is told about the call that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """The facts of one call of a trainer or a tester, and the client's lasting state.

    A function gets it in a parameter that is annotated `Context`, or named `context` or `ctx`.
    """

    client: str | int | None
    """The client's name, or None in the central test."""
    round: int
    """The number of the round, from 1."""
    rounds: int
    """The number of the run's last round, or 2**62 in a run without end."""
    seed: int
    """A 32-bit seed for this client and round. Python's, NumPy's and torch's global generators
    already have it, and so does a `DataLoader`'s own.
    """
    device: torch.device
    """The device that the model is on. Move your batches there."""
    state: dict[str, Any] = field(default_factory=dict)
    """A dict that is kept for this client across rounds, workers and restarts.

    It may hold tensors, arrays and plain values, also in the containers of `collections`. They come
    back with their types, and a value that could not fails the turn at once. A tensor that was on a
    GPU comes back on the client's device. Changes are rolled back if the client's update does not
    count, and a tester's are never kept.
    """
    log: Callable[[str, Any], None] = lambda name, value: None
    """`log(name, value)` publishes a number as live progress. It is no part of the round's merged
    metrics.
    """
