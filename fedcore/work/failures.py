"""What a client's error becomes."""

import traceback

from fedcore.clients import ClientId
from fedcore.errors import InvalidUpdate
from fedcore.ports.jobs import Outcome

_MAX_ERROR_LENGTH = 20_000


def timed_out(timeout: float) -> str:
    return f"timed out: the call took longer than client_timeout={timeout:g} seconds"


def failure(client: ClientId | None, error: BaseException) -> Outcome:
    if isinstance(error, InvalidUpdate):
        return Outcome(client=client, status="rejected", problem=str(error))
    text = "".join(traceback.format_exception(error))[-_MAX_ERROR_LENGTH:]
    return Outcome(client=client, status="failed", problem=text.encode(errors="replace").decode())
