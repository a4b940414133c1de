"""The session that the engine drives: jobs become orders for sites, and uploads become sums."""

import queue
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, structs

from fedcore import codec, states
from fedcore.errors import CodecError, InvalidInput, InvalidUpdate, NewerFormat
from fedcore.ports.executor import Ending, Session, Setup, Venue
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Outcome, Progress, Result
from fedcore.ports.stage import Update
from fedcore.work import uploads
from fedcore.work.intake import Intake
from fedcore.work.sums import Block
from fedcore_adapters.http.hub.attendance import Attendance, Timing
from fedcore_adapters.http.hub.dispatch import Dispatch
from fedcore_adapters.http.hub.errands import Errand
from fedcore_adapters.http.hub.keyring import Keyring
from fedcore_adapters.http.hub.shelf import Shelf
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.parcels import merge_announced
from fedcore_adapters.http.protocol import End, Order, SiteTerms
from fedcore_adapters.http.recipes import describe
from fedcore_adapters.http.spool import Spool

_SWEEP_SECONDS = 0.1
_FAREWELL_SECONDS = 5.0
_UPLOADS_IN_MEMORY = 64 << 20


class House(Struct, frozen=True, kw_only=True):
    """A coordinator's settings, which outlast its runs."""

    keyring: Keyring
    timing: Timing
    limits: Limits
    spool_dir: Path | None


class SiteSession:
    def __init__(self, house: House, setup: Setup, venue: Venue, central: Session | None) -> None:
        """`central` runs the central test, if there is one."""
        self.house = house
        self.terms = terms = setup.terms
        self.site_terms = _site_terms(setup)
        self.update_bytes = house.limits.update_bytes(terms)
        self.capacity = len(venue.roster) + 1
        self.end: End | None = None
        self._central = central
        self._cohort = max(venue.cohort, 1)
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._intake = Intake(terms)
        self._jobs: dict[int, tuple[Job, list[Errand]]] = {}
        self._template: tuple[Broadcast, Order] | None = None
        self._next_sweep = 0.0
        timeout = setup.client_timeout
        attendance = Attendance(
            venue.roster, house.timing, timeout, house.keyring.admits, time.monotonic()
        )
        longest_turn = None if timeout is None else timeout + house.timing.patience
        self.dispatch = Dispatch(attendance, terms, house.limits, longest_turn, self.wake)
        self.shelf = Shelf(house.spool_dir)

    @property
    def starting(self) -> bool:
        return self.dispatch.gathering()

    def new_spool(self) -> Spool:
        return Spool(self.house.spool_dir, max(_UPLOADS_IN_MEMORY // self._cohort, 1))

    def submit(self, job: Job) -> None:
        if any(assignment.client is None for assignment in job.assignments):
            assert self._central is not None
            self._central.submit(job)
            return
        errands = [self._errand(job, assignment) for assignment in job.assignments]
        self._jobs[job.id] = job, errands
        self.dispatch.post(job.id, (errand for errand in errands if errand.outcome is None))

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self.house.keyring.refresh()
            self.dispatch.sweep()
        news = self.dispatch.news()
        wait = 0 if news else min(_SWEEP_SECONDS, _SWEEP_SECONDS if timeout is None else timeout)
        if self._central is not None:
            news += self._central.poll(wait)
        else:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=max(wait, 0))
                while True:
                    self._wakeups.get_nowait()
        return news + self.dispatch.news()

    def take(self, job: int) -> Result:
        if job not in self._jobs:
            assert self._central is not None
            return self._central.take(job)
        taken, errands = self._jobs.pop(job)
        block = Block(self.terms)
        for errand in errands:
            block.add(*self._open(errand, taken.broadcast))
        return block.result()

    def abandon(self) -> None:
        self.dispatch.withdraw()
        self._jobs.clear()
        if self._central is not None:
            self._central.abandon()

    def wake(self) -> None:
        if self._central is not None:
            self._central.wake()
        else:
            self._wakeups.put(None)

    def conclude(self, ending: Ending) -> None:
        """A run that was stopped may be resumed, so its sites are left waiting."""
        if ending.reason != "stopped":
            weights = self.shelf.put("weights", ending.weights)
            self.see_off(End(ending.reason, ending.rounds, weights), _FAREWELL_SECONDS)

    def see_off(self, end: End, seconds: float) -> None:
        """Stay until the sites have heard of the end, since the host may now close its port."""
        self.end = structs.replace(end, weights=None)
        self.dispatch.withdraw(end)
        began = time.monotonic()
        while self.dispatch.present():
            if time.monotonic() - max(began, self.dispatch.moved) > seconds:
                break
            time.sleep(0.01)

    def close(self) -> None:
        self.dispatch.withdraw(close=True)
        self.shelf.close()
        self._jobs.clear()
        self._template = None

    def _errand(self, job: Job, assignment: Assignment) -> Errand:
        assert assignment.client is not None
        asked = job.kind == "ask"
        order = structs.replace(
            _blank_order(job.broadcast) if asked else self._order_of(job.broadcast),
            id=secrets.token_hex(12),
            kind=job.kind,
            notes=assignment.notes,
            state=assignment.state,
            remembers=assignment.memory is not None,
        )
        errand = Errand(job.id, assignment.client, order)
        if assignment.excuse is not None:
            errand.outcome = errand.fail(assignment.excuse)
        return errand

    def _order_of(self, broadcast: Broadcast) -> Order:
        """What all orders from one broadcast share. Its tensors go on the shelf."""
        if self._template is None or self._template[0] is not broadcast:
            announced = merge_announced(broadcast.announced)
            order = structs.replace(
                _blank_order(broadcast),
                weights=self.shelf.put("weights", broadcast.weights),
                announced=self.shelf.put("announced", announced) if announced else None,
                config=_packed_config(broadcast),
            )
            orders = (errands[0].order for _, errands in self._jobs.values() if errands)
            self.shelf.keep({name for each in orders for name in (each.weights, each.announced)})
            self._template = broadcast, order
        return self._template[1]

    def _open(self, errand: Errand, broadcast: Broadcast) -> tuple[Outcome, Update | None]:
        outcome, cursor, errand.tensors = errand.outcome, errand.tensors, None
        assert outcome is not None
        if cursor is None:
            return outcome, None
        try:
            try:
                base = uploads.base_for(self.terms, broadcast.weights)
                tensors = codec.read(cursor, base, max_bytes=self.update_bytes)
            except (CodecError, NewerFormat) as error:
                raise InvalidUpdate(f"its tensors cannot be decoded: {error!s:.300}") from None
            if cursor.remaining:
                raise InvalidUpdate(f"{cursor.remaining:,} bytes follow its tensors")
            update = uploads.from_tensors(errand.client, outcome.examples["train"], tensors)
            return outcome, self._intake.accept(update, broadcast)
        except InvalidUpdate as error:
            return errand.refuse(error), None


def _site_terms(setup: Setup) -> SiteTerms:
    terms = setup.terms
    return SiteTerms(
        seed=terms.seed,
        rounds=terms.rounds,
        layout=terms.layout,
        stages=tuple(map(describe, terms.stages)),
        client_metrics=terms.client_metrics,
        max_examples=terms.max_examples,
        threads=setup.threads,
        client_timeout=setup.client_timeout,
    )


def _blank_order(broadcast: Broadcast) -> Order:
    return Order(id="", kind="ask", round=broadcast.round, staleness=broadcast.staleness)


def _packed_config(broadcast: Broadcast) -> bytes:
    try:
        return states.pack(broadcast.config) if broadcast.config else b""
    except InvalidInput as error:
        raise InvalidInput(
            f"config= cannot be sent to sites, where only plain values and tensors go: {error}"
        ) from None
