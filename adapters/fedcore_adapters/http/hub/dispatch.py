"""The books of one open run, shared by the engine's thread and the app's event loop.

Every method is short and takes the one lock, so neither side ever waits long for the other.
"""

import logging
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedcore.clients import ClientId
from fedcore.ports.executor import Terms
from fedcore.ports.jobs import Finished, Outcome, Progress
from fedcore_adapters.http.bell import Bell
from fedcore_adapters.http.hub.attendance import Attendance, Seat
from fedcore_adapters.http.hub.errands import Errand
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.protocol import Drop, End, Instruction, Join, Log, Refusal, Status
from fedcore_adapters.http.spool import Cursor

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Desk:
    errands: deque[Errand] = field(default_factory=deque)
    """A site is given the first of these until it is settled."""
    delivered: str | None = None
    bell: Bell | None = None

    def ring(self) -> None:
        if self.bell is not None:
            self.bell.ring()
            self.bell = None


class Dispatch:
    def __init__(
        self,
        attendance: Attendance,
        terms: Terms,
        limits: Limits,
        longest_turn: float | None,
        wake: Callable[[], None],
    ) -> None:
        self.id = secrets.token_hex(16)
        self.moved = 0.0
        """When tensors last travelled."""
        self._attendance = attendance
        self._terms = terms
        self._limits = limits
        self._longest_turn = longest_turn
        self._wake = wake
        self._lock = threading.Lock()
        self._desks = {client: _Desk() for client in attendance.seats}
        self._unsettled: Counter[int] = Counter()
        self._news: list[Progress | Finished] = []
        self._end: End | None = None
        self._closed = False

    # The engine's side.

    def post(self, job: int, errands: Iterable[Errand]) -> None:
        with self._lock:
            for errand in errands:
                desk = self._desks[errand.client]
                desk.errands.append(errand)
                self._unsettled[job] += 1
                if len(desk.errands) == 1:
                    desk.ring()
            if job not in self._unsettled:
                self._news.append(Finished(job))

    def news(self) -> list[Progress | Finished]:
        with self._lock:
            news, self._news = self._news, []
            return news

    def sweep(self) -> None:
        """Fail the errands that are no longer waited for."""
        with self._lock:
            now = time.monotonic()
            attended = self._attendance.attended(now) if self._unsettled else False
            for client, desk in self._desks.items():
                if not desk.errands:
                    continue
                if absence := self._attendance.absence(client, attended):
                    while desk.errands:
                        self._settle(desk.errands[0], desk.errands[0].fail(absence))
                elif attended and (lateness := self._lateness(desk.errands[0], now)):
                    self._settle(desk.errands[0], desk.errands[0].fail(lateness))

    def withdraw(self, end: End | None = None, *, close: bool = False) -> None:
        """Drop every errand, and tell the sites of the end if there is one."""
        with self._lock:
            self._end, self._closed = end, close
            self._unsettled.clear()
            self._news.clear()
            for desk in self._desks.values():
                if desk.errands or end or close:
                    desk.errands.clear()
                    desk.ring()

    def present(self) -> list[ClientId]:
        with self._lock:
            return self._attendance.present(time.monotonic())

    def gathering(self) -> bool:
        with self._lock:
            return self._attendance.gathering(time.monotonic())

    def departed(self) -> dict[ClientId, str]:
        """The processes that have left, by their site."""
        with self._lock:
            seats = self._attendance.seats.items()
            return {client: seat.holder for client, seat in seats if seat.left and seat.holder}

    # The sites' side.

    def check_member(self, client: ClientId) -> None:
        if client not in self._desks:
            raise Refusal(Status.FORBIDDEN, f"The site {client!r} is not a client of this run.")

    def join(self, client: ClientId, holder: str, join: Join) -> None:
        self.check_member(client)
        with self._lock:
            if join.session != self.id or self._closed:
                raise join_first()
            seat = self._attendance.seats[client]
            seat.objection = join.objection
            if join.objection is None:
                seat.holder, seat.left = holder, False
                self._attendance.hear(seat, time.monotonic())
                self._desks[client].ring()
        if join.objection is None:
            _log.info("Site %r joined.", client)
        else:
            _log.warning("Site %r cannot join: %.500r", client, join.objection)

    def leave(self, client: ClientId, holder: str) -> None:
        with self._lock:
            self._hear(client, holder).left = True
            self._desks[client].ring()
        _log.info("Site %r left.", client)
        self._wake()

    def instruct(
        self, client: ClientId, holder: str, working: str | None, bell: Bell | None
    ) -> Instruction | None:
        """What the site should do now. If there is nothing new, `bell` rings once there is."""
        with self._lock:
            seat, desk = self._hear(client, holder), self._desks[client]
            if self._end is not None:
                return self._end
            if desk.errands and not seat.left:
                errand = desk.errands[0]
                if errand.order.id != working:
                    errand.started = errand.started or time.time()
                    errand.moved = time.monotonic()
                    return errand.order
            elif working not in (None, desk.delivered):
                return Drop()
            if bell is not None:
                desk.ring()  # An earlier poll, whose connection was cut, need wait no longer.
                desk.bell = bell
            return None

    def errand(self, client: ClientId, holder: str, order: str) -> Errand:
        with self._lock:
            self._hear(client, holder)
            errands = self._desks[client].errands
            if not errands or errands[0].order.id != order or errands[0].moved is None:
                raise unwanted()
            return errands[0]

    def fetching(self, client: ClientId, holder: str, name: str) -> None:
        """Note a download's progress, or refuse tensors that the site has no order for."""
        with self._lock:
            self._hear(client, holder)
            errands = self._desks[client].errands
            if errands and name in (errands[0].order.weights, errands[0].order.announced):
                errands[0].moved = time.monotonic()
            elif self._end is None or name != self._end.weights:
                raise unwanted()
            self.moved = time.monotonic()

    def log(self, errand: Errand, log: Log) -> None:
        if not self._terms.client_metrics:
            return
        with self._lock:
            if self._is_open(errand):
                first, room = max(log.first, errand.logged), self._limits.progress - log.first
                points = log.points[first - log.first : max(room, 0)]
                errand.logged = first + len(points)
                self._news += (Progress(errand.job, errand.client, *point) for point in points)
        self._wake()

    def deliver(self, errand: Errand, outcome: Outcome, tensors: Cursor | None = None) -> None:
        """Settle an errand with what its site sent. Only the first call counts."""
        with self._lock:
            if not self._is_open(errand):
                raise unwanted()
            self._desks[errand.client].delivered = errand.order.id
            errand.tensors = tensors
            self._settle(errand, outcome)

    def _hear(self, client: ClientId, holder: str) -> Seat:
        seat = self._attendance.seats.get(client)
        if seat is None or seat.holder is None or self._closed:
            raise join_first()
        if seat.holder != holder:
            raise Refusal(Status.REPLACED, f"Another process has joined as {client!r}.")
        if not seat.left:
            self._attendance.hear(seat, time.monotonic())
        return seat

    def _is_open(self, errand: Errand) -> bool:
        errands = self._desks[errand.client].errands
        return bool(errands) and errands[0] is errand

    def _lateness(self, errand: Errand, now: float) -> str | None:
        """A site times its own trainer. This is for one that keeps calling but never answers."""
        if self._longest_turn and errand.moved and now - errand.moved > self._longest_turn:
            return f"timed out: the site gave no answer in {self._longest_turn:g} seconds"
        return None

    def _settle(self, errand: Errand, outcome: Outcome) -> None:
        desk = self._desks[errand.client]
        desk.errands.popleft()
        errand.outcome, errand.upload = outcome, None
        if desk.errands or desk.delivered != errand.order.id:
            desk.ring()
        self._unsettled[errand.job] -= 1
        if not self._unsettled[errand.job]:
            del self._unsettled[errand.job]
            self._news.append(Finished(errand.job))
            self._wake()


def join_first() -> Refusal:
    return Refusal(Status.JOIN_FIRST, "The site has not joined the run that is open, if one is.")


def unwanted() -> Refusal:
    return Refusal(Status.UNWANTED, "This site has no such order; it may be settled or withdrawn.")
