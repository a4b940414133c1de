"""The session that the engine drives: jobs become assignments, and uploads become sums."""

import logging
import queue
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fedcore import codec
from fedcore.clients import ClientData, ClientId
from fedcore.codec import states
from fedcore.errors import CodecError, InvalidInput, InvalidUpdate, NewerFormat
from fedcore.executors import BroadcastCache
from fedcore.ports.executor import ClusterInfo, FinalState, Session, WorkerConfig
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job, Outcome, Progress, Result
from fedcore.ports.stage import Update
from fedcore.settings import fill
from fedcore.weights import Weights, mapped
from fedcore.work import Block, UpdateValidator, uploads
from fedcore_adapters.http.coordinator.downloads import DownloadCache
from fedcore_adapters.http.coordinator.liveness import Liveness, Timing
from fedcore_adapters.http.coordinator.pending import PendingAssignment
from fedcore_adapters.http.coordinator.queues import AssignmentQueues
from fedcore_adapters.http.coordinator.token_store import TokenStore
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.payloads import merge_announced
from fedcore_adapters.http.protocol import RunEnded, SiteAssignment, SiteProtocolConfig
from fedcore_adapters.http.spool import PagingOut, Spool
from fedcore_adapters.http.stage_specs import describe

_log = logging.getLogger(__name__)
_SWEEP_SECONDS = 0.1
_END_NOTICE_SECONDS = 5.0
_UPLOADS_IN_MEMORY = 64 << 20
_WEIGHTS_IN_MEMORY = 64 << 20


class CoordinatorConfig(Struct, frozen=True, kw_only=True):
    """A coordinator's settings, which outlast its runs."""

    token_store: TokenStore
    timing: Timing
    limits: Limits
    spool_dir: Path | None


class SiteSession:
    def __init__(
        self,
        config: CoordinatorConfig,
        setup: WorkerConfig,
        cluster: ClusterInfo,
        central: Session | None,
        description: dict[str, Any],
    ) -> None:
        """`central` runs the central test, if there is one."""
        self.config = config
        self.run_id = cluster.run_id
        self.description = description
        self.latest_config = _packed_config(cluster.first_config())
        self.terms = terms = setup.terms
        self.site_terms = _config_for_sites(setup)
        self.update_bytes = config.limits.update_bytes(terms)
        self.capacity = len(cluster.roster) + 1
        self.end: RunEnded | None = None
        self._central = central
        self._cohort = max(cluster.cohort, 1)
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._validator = UpdateValidator(terms)
        self._broadcasts: dict[int, Broadcast] = {}
        self._templates = BroadcastCache(self._template)
        self._next_sweep = 0.0
        timeout = setup.client_timeout
        liveness = Liveness(
            cluster.roster, config.timing, timeout, config.token_store.admits, time.monotonic()
        )
        longest_turn = None if timeout is None else timeout + config.timing.patience
        self.queues = AssignmentQueues(liveness, terms, config.limits, longest_turn, self.wake)
        self.downloads = DownloadCache(config.spool_dir)

    @property
    def starting(self) -> bool:
        return self.queues.gathering()

    def new_spool(self) -> Spool:
        return Spool(self.config.spool_dir, max(_UPLOADS_IN_MEMORY // self._cohort, 1))

    def submit(self, job: Job) -> None:
        if any(assignment.client is None for assignment in job.assignments):
            assert self._central is not None
            self._central.submit(job)
            return
        self._broadcasts[job.id] = job.broadcast
        messages = [self._for_site(job, each) for each in job.assignments]
        self.latest_config = messages[0].config
        self.queues.post(job, messages)

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self.config.token_store.refresh()
            self.queues.sweep()
        news = self.queues.news()
        wait = 0 if news else min(_SWEEP_SECONDS, _SWEEP_SECONDS if timeout is None else timeout)
        if self._central is not None:
            news += self._central.poll(wait)
        else:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=max(wait, 0))
                while True:
                    self._wakeups.get_nowait()
        return news + self.queues.news()

    def take(self, job: int) -> Result:
        if job not in self._broadcasts:
            assert self._central is not None
            return self._central.take(job)
        into: Weights = {}
        block, broadcast = Block(self.terms, into), self._broadcasts.pop(job)
        for pending in self.queues.take(job):
            self.spill(into)
            outcome, update = self._open(pending, broadcast)
            if update and update.weight and self._validator.fusable and not into:
                into |= update.delta  # The sum goes on in the first update's memory.
            block.add(outcome, update)
            del update
        return block.result()

    def spill(self, weights: Weights) -> None:
        if sum(tensor.nbytes for tensor in weights.values()) >= _WEIGHTS_IN_MEMORY:
            try:
                mapped.spill(weights, self.config.spool_dir)
            except OSError as error:
                _log.warning("The weights stay in memory, since spool_dir fails: %s", error)

    def abandon(self) -> None:
        self.queues.withdraw()
        self._broadcasts.clear()
        if self._central is not None:
            self._central.abandon()

    def wake(self) -> None:
        if self._central is not None:
            self._central.wake()
        else:
            self._wakeups.put(None)

    def add_clients(self, names: Sequence[ClientId], data: Mapping[Any, ClientData]) -> None:
        self.config.token_store.refresh(now=True)
        for name in names:
            if not self.config.token_store.admits(name):
                raise InvalidInput(f"The site {name!r} has no token. Grant it one first.")
        self.capacity += self.queues.expect(names)

    def reason_to_end(self, quorum: int) -> str | None:
        return self.queues.reason_to_end(quorum)

    def retired(self) -> list[ClientId]:
        return self.queues.retired()

    def conclude(self, ending: FinalState) -> None:
        """A run that was stopped may be resumed, so its sites are left waiting."""
        if ending.reason != "stopped":
            weights = self.downloads.put("weights", ending.weights)
            self.announce_end(RunEnded(ending.reason, ending.rounds, weights), _END_NOTICE_SECONDS)

    def announce_end(self, end: RunEnded, seconds: float) -> None:
        """Stay until the sites have heard of the end, since the host may now close its port."""
        self.end = structs.replace(end, weights=None, description=self.description)
        self.queues.withdraw(end)
        began = time.monotonic()
        while self.queues.present():
            if time.monotonic() - max(began, self.queues.moved) > seconds:
                break
            time.sleep(0.01)

    def close(self) -> None:
        self.queues.withdraw(close=True)
        self.downloads.close()
        self._broadcasts.clear()
        self._templates.clear()

    def _for_site(self, job: Job, assignment: Assignment) -> SiteAssignment:
        asked = job.kind == "ask"
        return structs.replace(
            _blank_assignment(job.broadcast) if asked else self._templates.get(job.broadcast).value,
            id=secrets.token_hex(12),
            kind=job.kind,
            notes=assignment.notes,
            state=assignment.state,
            remembers=assignment.memory is not None,
        )

    def _template(self, broadcast: Broadcast) -> SiteAssignment:
        """What all assignments from one broadcast share. Its tensors can be fetched from now on."""
        announced = merge_announced(broadcast.announced)
        template = structs.replace(
            _blank_assignment(broadcast),
            weights=self.downloads.put("weights", broadcast.weights),
            announced=self.downloads.put("announced", announced) if announced else None,
        )
        self.downloads.keep(self.queues.tensors_wanted())
        return template

    def _open(
        self, pending: PendingAssignment, broadcast: Broadcast
    ) -> tuple[Outcome, Update | None]:
        outcome, cursor = pending.outcome, pending.tensors
        assert outcome is not None
        if cursor is None:
            return outcome, None
        try:
            try:
                base = uploads.base_for(self.terms, broadcast.weights)
                tensors = codec.read(PagingOut(cursor), base, max_bytes=self.update_bytes)
            except (CodecError, NewerFormat) as error:
                raise InvalidUpdate(f"its tensors cannot be decoded: {error!s:.300}") from None
            if cursor.remaining:
                raise InvalidUpdate(f"{cursor.remaining:,} bytes follow its tensors")
            update = uploads.from_tensors(
                self.terms, pending.client, outcome.examples["train"], tensors
            )
            return outcome, self._validator.accept(update, broadcast)
        except InvalidUpdate as error:
            return pending.refuse(error), None


def _config_for_sites(setup: WorkerConfig) -> SiteProtocolConfig:
    values = structs.asdict(setup) | structs.asdict(setup.terms)
    return fill(SiteProtocolConfig, values, stages=tuple(map(describe, setup.terms.stages)))


def _blank_assignment(broadcast: Broadcast) -> SiteAssignment:
    return SiteAssignment(
        id="",
        kind="ask",
        round=broadcast.round,
        staleness=broadcast.staleness,
        rounds=broadcast.rounds,
        config=_packed_config(broadcast.config),
    )


def _packed_config(config: Mapping[str, Any]) -> bytes:
    try:
        return states.pack(config) if config else b""
    except InvalidInput as error:
        raise InvalidInput(
            f"config= cannot be sent to sites, where only plain values and tensors go: {error}"
        ) from None
