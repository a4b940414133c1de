"""Carrying a worker's log records to the host's own handlers."""

import logging
from collections.abc import Callable
from typing import Any

from msgspec import Struct


class LogEntry(Struct, frozen=True):
    """A worker's log record, in a form that can be sent to the host."""

    fields: dict[str, Any]
    """The record's attributes, as plain values."""
    logger: str
    """The host's logger that gets the record. It lies above any logger that has already handled the
    record in the worker.
    """

    def handle(self) -> None:
        """Pass the record to this process's log handlers."""
        logging.getLogger(self.logger).handle(logging.makeLogRecord(self.fields))


def levels() -> dict[str, int]:
    """The levels that the host has set, by logger."""
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return {each.name: each.level for each in loggers if getattr(each, "level", 0)}  # type: ignore[union-attr]


def forward(host_levels: dict[str, int], send: Callable[[LogEntry], None]) -> None:
    """Send this process's log records to the host. Call it only in a process that fedcore
    started.
    """
    for name, level in host_levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.handlers = [_Forwarder(send)]


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[LogEntry], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # It fills in `message` and `exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            self._send(LogEntry({k: _plain(v) for k, v in fields.items()}, _unhandled(record.name)))
        except Exception:
            self.handleError(record)


def _plain(value: Any) -> Any:
    if type(value) in (bool, float, type(None)) or (type(value) is int and abs(value) < 2**63):
        return value
    return str(value).encode(errors="replace").decode()


def _unhandled(name: str) -> str:
    logger = logging.getLogger(name)
    while logger.parent is not None:
        if any(not isinstance(each, logging.NullHandler) for each in logger.handlers):
            name = logger.parent.name
        logger = logger.parent
    return name
