"""How code that runs in a client's turn tells the run of trouble. The run makes it a warning."""

from contextvars import ContextVar

from fedcore.ports.jobs import Notice

_MOST = 20

_RAISED: ContextVar[dict[tuple[str, str], Notice | None]] = ContextVar("fedcore_notices")


def notice(code: str, message: str, subject: str = "") -> None:
    """The message names the cause and the fix. Outside a turn this does nothing."""
    raised = _RAISED.get({})
    if len(raised) < _MOST:
        raised.setdefault((code, subject), Notice(code, message, subject))


def rule_out(code: str) -> None:
    """The fix is in place for this turn, so the notice is void, whether it came or is to come."""
    _RAISED.get({})[code, ""] = None


def begin() -> None:
    _RAISED.set({})


def raised() -> tuple[Notice, ...]:
    return tuple(filter(None, _RAISED.get().values()))
