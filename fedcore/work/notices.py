"""How code that runs in a client's turn tells the run of trouble. The run makes it a warning."""

from contextvars import ContextVar

from fedcore.ports.jobs import Notice

_MOST = 20

_RAISED: ContextVar[dict[tuple[str, str], Notice | None]] = ContextVar("fedcore_notices")


def notice(code: str, message: str, subject: str = "") -> None:
    """Report trouble from inside a client's turn, which the run then issues as a warning.

    Outside a turn this does nothing.

    Args:
        code: The warning's stable code.
        message: The cause and the fix.
        subject: What it is about, if one code can have several causes that each deserve a warning.
    """
    raised = _RAISED.get({})
    if len(raised) < _MOST:
        raised.setdefault((code, subject), Notice(code, message, subject))


def rule_out(code: str) -> None:
    """Suppress the notice of this code for the whole turn, because its fix is in place."""
    _RAISED.get({})[code, ""] = None


def begin() -> None:
    _RAISED.set({})


def raised() -> tuple[Notice, ...]:
    return tuple(filter(None, _RAISED.get().values()))
