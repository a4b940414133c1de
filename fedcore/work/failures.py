"""The text that a client's error is logged as, and reading its cause back."""

import re
import sysconfig
import traceback
from itertools import dropwhile
from pathlib import Path

from fedcore.clients import ClientId
from fedcore.errors import InvalidUpdate, PolicyRefused
from fedcore.ports.jobs import Outcome

_MAX_ERROR_LENGTH = 19_000
_FEDCORE = str(Path(__file__).parents[1] / "_")[:-1]
_LIBRARIES = (_FEDCORE, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def timed_out(timeout: float, setting: str = "client_timeout") -> str:
    return f"timed out: the call took longer than {setting}={timeout:g} seconds"


def is_library(file: str) -> bool:
    """Whether code in this file is installed, rather than the user's own."""
    return file.startswith(_LIBRARIES) or "site-packages" in file or "fedcore_adapters" in file


def failure(client: ClientId | None, error: BaseException) -> Outcome:
    """The text begins with the user's own line, and its traceback where fedcore called out."""
    if isinstance(error, InvalidUpdate):
        return Outcome(client=client, status="rejected", problem=str(error))
    if isinstance(error, PolicyRefused):
        return Outcome(client=client, status="failed", problem=str(error), refused=error.rule)
    report = traceback.TracebackException.from_exception(error)
    own = [frame for frame in report.stack if not is_library(frame.filename)]
    head = ""
    if own:
        what = f"{type(error).__name__}: {error}".partition("\n")[0]
        head = f"{own[-1].filename}:{own[-1].lineno}, in {own[-1].name}: {what}"[:900] + "\n"
        report.stack[:] = dropwhile(lambda frame: frame is not own[0], report.stack)
    text = head + "".join(report.format())[-_MAX_ERROR_LENGTH:]
    return Outcome(client=client, status="failed", problem=text.encode(errors="replace").decode())


def error_cause(error: str) -> str:
    """The line of a logged error that says what went wrong.

    In a traceback that is the first line of the last exception, whose message may go on for many
    lines. A line that ends with a colon only introduces the cause, so the next is joined to it.
    """
    # An exception group draws a margin beside its members.
    lines = re.sub(r"(?m)^ +\| ", "", error).strip("\n").splitlines()
    frames = [place for place, line in enumerate(lines) if line.startswith('  File "')]
    rest = lines[frames[-1] :] if frames else lines
    said = dropwhile(lambda line: line.startswith(" "), rest)
    first, second, *_ = *filter(None, map(str.strip, said)), "", ""
    return f"{first} {second}".strip() if first.endswith(":") else first or error.strip()
