"""The adapter's log lines on the terminal, for as long as a command runs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedcore.cli.plugins import printable


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(*map(printable, record.getMessage().splitlines()), sep="\n", file=sys.stderr)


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
