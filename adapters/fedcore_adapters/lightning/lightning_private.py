"""What rests on Lightning's private names. Where one is gone, Lightning does as it usually does."""

from typing import Any


def leave_signals_alone(trainer: Any) -> None:
    """On a main thread, as in a worker, a `Trainer` would put off SIGTERM until its next batch."""
    if connector := getattr(trainer, "_signal_connector", None):
        connector.register_signal_handlers = lambda: None
