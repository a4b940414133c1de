"""The page, the summary that it polls, and the stream of events."""

import re
import sqlite3
import threading
import uuid
from collections.abc import Callable
from typing import Any

from msgspec import json
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from fedcore.errors import FedcoreError, InvalidInput
from fedcore_adapters.dashboard.aggregate import RunAggregate
from fedcore_adapters.dashboard.document import document
from fedcore_adapters.dashboard.source import WatchedRun, is_running
from fedcore_adapters.dashboard.stream import EventStream
from fedcore_adapters.dashboard.summary import View, summarize
from fedcore_adapters.dashboard.timeline import timeline

_READING_SECONDS = 0.4
"""A long log is shown in part after this long, and the page asks again at once."""
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Routes:
    """The handlers are not async, so Starlette runs them, and their queries, on threads."""

    def __init__(self, source: WatchedRun) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._aggregate: RunAggregate | None = None
        self._edition = ""

    def table(self) -> list[Route]:
        handlers = {"/": self._page, "/summary": self._summary, "/events": self._events}
        return [Route(path, _answering(handler)) for path, handler in handlers.items()]

    def _page(self, request: Request) -> Response:
        html, policy = document()
        return HTMLResponse(html, headers={"content-security-policy": policy})

    def _summary(self, request: Request) -> Response:
        query = request.query_params
        first, last, round = (_whole(key, query.get(key)) for key in ("first", "last", "round"))
        with self._lock:
            aggregate, state = self._read_on()
            if aggregate is None or aggregate.started is None:
                return _json({"state": "waiting", "version": ""})
            version = f"{self._edition}.{aggregate.seq}.{state}"
            if query.get("version") == version:
                return Response(status_code=204)
            newest = aggregate.newest_round
            view = View(first, last or newest, query.get("match", ""))
            close_up = timeline(aggregate.store, min(round or newest, newest), newest)
            head = {"state": state, "version": version, "timeline": close_up}
            return _json(head | summarize(aggregate, view))

    def _read_on(self) -> tuple[RunAggregate | None, str]:
        """The aggregate with the log's news, and the state of the run."""
        if (store := self._source.store()) is None:
            self._aggregate = None
            return None, "waiting"
        aggregate = self._aggregate
        if aggregate is None or aggregate.store is not store or aggregate.is_outdated():
            aggregate = self._aggregate = RunAggregate(store)
            self._edition = uuid.uuid4().hex
        # Asked before reading, or a run that ended in between would seem to have been killed.
        running = is_running(store)
        if not aggregate.catch_up(_READING_SECONDS) or aggregate.is_outdated():
            return aggregate, "loading"
        if aggregate.finished is not None:
            return aggregate, aggregate.finished.reason
        return aggregate, "running" if running else "interrupted"

    def _events(self, request: Request) -> Response:
        query = request.query_params
        resumed = request.headers.get("last-event-id")
        after = _whole("Last-Event-ID", resumed) if resumed else _whole("after", query.get("after"))
        stream = EventStream(self._source, after, frozenset(query.getlist("kind")))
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
        except (FedcoreError, OSError, sqlite3.Error) as error:
            response = PlainTextResponse(str(error), 400 if type(error) is InvalidInput else 503)
        response.headers.update(_HEADERS)
        return response

    return answer


def _whole(name: str, text: str | None) -> int:
    if text and not re.fullmatch(r"[0-9]{1,18}", text):
        raise InvalidInput(f"{name} must be a whole number of at most 18 digits.")
    return int(text or 0)


def _json(value: Any) -> Response:
    return Response(json.encode(value), media_type="application/json")
