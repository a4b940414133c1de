"""The adapter's log lines and warnings on the terminal, for as long as a command runs."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from fedcore.cli.plugins import printable
from fedcore.errors import FedcoreWarning


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(*record.getMessage().splitlines())


@contextmanager
def logging_to_console() -> Iterator[None]:
    logger, handler = logging.getLogger("fedcore_adapters.http"), _ConsoleHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def warnings_to_console() -> Iterator[None]:
    """Without the file and the line that raised each, which say nothing to a command's user."""
    with warnings.catch_warnings(action="default", category=FedcoreWarning):
        warnings.showwarning = lambda message, *place, **more: say(f"Warning: {message}")
        yield
