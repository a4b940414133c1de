"""A run's curves as plain text, for pandas, jq and spreadsheets."""

import csv
import io
import re
from os import PathLike
from typing import ClassVar

from msgspec import json

from fedcore.cli.plugins import printable
from fedcore.errors import InvalidInput
from fedcore.events import RunStarted
from fedcore_adapters.trackers.resumable_file import ResumableFile, may_begin_with, place
from fedcore_adapters.trackers.tracker import TrackedRound


class _TextTracker(ResumableFile):
    _HEADER: ClassVar[bytes] = b""
    _OPENING: ClassVar[bytes]
    """How every such file begins."""

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__()
        self.path = place("path", path, folder=False)
        if not may_begin_with(self.path, self._OPENING):
            raise InvalidInput(f"{self.path} holds something else. Give another path.")

    def _begin(self, first: RunStarted) -> None:
        self._rewind(self.path, self._HEADER)


class CSV(_TextTracker):
    """Writes a run's curves to the file `path`, as rows of `round,time,metric,value`.

    A metric's name begins with its split, so a spreadsheet never takes it for a formula, a number
    or a date. Control characters are escaped, and a formula after a semicolon gets an apostrophe.
    """

    _HEADER = _OPENING = b"round,time,metric,value\r\n"

    def _record(self, point: TrackedRound) -> bytes:
        text = io.StringIO()
        rows = ((point.round, point.time, _cell(name), v) for name, v in point.values.items())
        csv.writer(text).writerows(rows)
        return text.getvalue().encode()


class JSONLines(_TextTracker):
    """Writes a run's curves to the file `path`, as one JSON object for each round.

    NaN and the infinities are `null`.
    """

    _OPENING = b'{"round":'

    def _record(self, point: TrackedRound) -> bytes:
        return json.encode({"round": point.round, "time": point.time, **point.values}) + b"\n"


def _cell(name: str) -> str:
    """A name begins with its split, so a spreadsheet takes it for no formula, number or date.

    But one that is set to split at semicolons would begin a cell inside it.
    """
    return re.sub(r';(?=[ "]*[=+\-@])', ";'", printable(name))
