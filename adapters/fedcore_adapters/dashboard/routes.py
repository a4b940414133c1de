"""The page, the summary that it polls, and the stream of events."""

import re
from collections.abc import Callable

from msgspec import json
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from fedcore.errors import InvalidInput
from fedcore_adapters.dashboard.document import document
from fedcore_adapters.dashboard.reader import UNREADABLE, SummaryReader
from fedcore_adapters.dashboard.source import WatchList, chosen_among
from fedcore_adapters.dashboard.stream import EventStream
from fedcore_adapters.dashboard.view import View, listed

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Routes:
    """The handlers are not async, so Starlette runs them, and their queries, on threads."""

    def __init__(self, watched: WatchList) -> None:
        self._watched = watched
        self._reader = SummaryReader(watched)

    def table(self) -> list[Route]:
        handlers = {"/": self._page, "/summary": self._summary, "/events": self._events}
        return [Route(path, _answering(handler)) for path, handler in handlers.items()]

    def _page(self, request: Request) -> Response:
        html, policy = document()
        return HTMLResponse(html, headers={"content-security-policy": policy})

    def _summary(self, request: Request) -> Response:
        query = request.query_params
        first, last, round, columns = (
            _whole(key, query.get(key)) for key in ("first", "last", "round", "columns")
        )
        filters = query.get("match", ""), query.get("client", ""), query.getlist("show")
        view = View(first, last, round, columns, *filters)
        answer = self._reader.answer(query.get("run"), view, query.get("version"))
        if answer is None:
            return Response(status_code=204)
        return Response(json.encode(answer), media_type="application/json")

    def _events(self, request: Request) -> Response:
        query = request.query_params
        resumed = request.headers.get("last-event-id")
        after = _whole("Last-Event-ID", resumed) if resumed else _whole("after", query.get("after"))
        runs = self._watched.runs()
        if (name := chosen_among(runs, query.get("run"))) is None:
            raise InvalidInput(f"Say whose events, with ?run=NAME. The runs are {listed(runs)}.")
        stream = EventStream(runs[name], after, frozenset(query.getlist("kind")))
        if stream.is_spent():
            return Response(status_code=204)  # The one answer that stops a browser's reconnecting.
        return StreamingResponse(
            stream if request.method == "GET" else (),
            media_type="text/event-stream",
            headers={"x-accel-buffering": "no"},
        )


def _answering(handler: Callable[[Request], Response]) -> Callable[[Request], Response]:
    def answer(request: Request) -> Response:
        try:
            response = handler(request)
        except UNREADABLE as error:
            response = PlainTextResponse(str(error), 400 if type(error) is InvalidInput else 503)
        response.headers.update(_HEADERS)
        return response

    return answer


def _whole(name: str, text: str | None) -> int:
    if text and not re.fullmatch(r"[0-9]{1,18}", text):
        raise InvalidInput(f"{name} must be a whole number of at most 18 digits.")
    return int(text or 0)
