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


class Notes:
    """Says each thing once, though a site builds every run anew and a note may be a warning too."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._muted = False

    def say(self, *lines: str, prefix: str = "") -> None:
        if not self._muted:
            say(*(prefix + line for line in lines if line not in self._said))
            self._said.update(lines)

    def warn(self, *lines: str) -> None:
        self.say(*lines, prefix="Warning: ")

    @contextmanager
    def muted(self) -> Iterator[None]:
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    @contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Without the file and the line that raised each, which say nothing to a command's user."""
        with warnings.catch_warnings(action="always", category=FedcoreWarning):
            warnings.showwarning = lambda message, *place, **more: self.warn(str(message))
            yield
