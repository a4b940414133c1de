"""The log, folded as it grows, so that a look at a long run costs only its newest events."""

import time
import uuid
from collections import defaultdict

from fedcore import events
from fedcore.cli.plugins import WorkerStarts
from fedcore.clients import ClientId
from fedcore.metrics import Metrics
from fedcore.stores import Store
from fedcore_adapters.dashboard.client_status import ClientRecord, paces, trouble_of
from fedcore_adapters.dashboard.commands import HostAction, SettingCourses
from fedcore_adapters.dashboard.incidents import IncidentGroups
from fedcore_adapters.dashboard.series import Series
from fedcore_adapters.dashboard.settings import LoggedSettings
from fedcore_adapters.dashboard.source import is_running

_KINDS = (
    *(events.RunStarted, events.RunFinished, events.RunForked, events.RunPaused, events.RunResumed),
    *(events.RunConfigured, events.ClientsAdded, events.ClientsRemoved, events.SettingChanged),
    *(events.RoundStarted, events.RoundCompleted, events.RoundTimed, events.ModelTested),
    *(events.UpdateAccepted, events.UpdateRejected, events.ClientFailed, events.PrivacySpent),
    *(events.CheckpointSaved, events.CheckpointDeleted),
    *(events.StateDamaged, events.SubscriberFailed, events.WarningRaised),
)
_PAGE = 5000


class RunAggregate:
    """It only adds. Once `is_outdated`, recovery has voided events, and a new one must begin."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.state = "loading"
        self.started: events.RunStarted | None = None
        self.finished: events.RunFinished | None = None
        self.fork: events.RunForked | None = None
        self.privacy: events.PrivacySpent | None = None
        self.settings = LoggedSettings({}, frozenset(), identity="")
        self.first_round = 1
        """0 in a run that tested its starting weights."""
        self.newest_round = 0
        """The round under way, or else the last one completed."""
        self.completed = 0
        self.planned: int | None = None
        self.population = 0
        self.metrics: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(Series))
        """By name, then split."""
        self.uploaded, self.seconds, self.left_out, self.epsilon, self.tested = (
            Series() for _ in range(5)
        )
        self.clients: dict[ClientId, ClientRecord] = defaultdict(ClientRecord)
        self.total = ClientRecord()
        self.starting: set[int] = set()
        """The `seq` of each update whose time includes its worker's start."""
        self.checkpoints: dict[int, events.CheckpointSaved] = {}
        self.incidents = IncidentGroups()
        self.actions: list[HostAction] = []
        self.courses = SettingCourses()
        self.warnings: list[events.WarningRaised] = []
        self._edition, self._seq = uuid.uuid4().hex, 0
        self._worker_starts: WorkerStarts
        self._paused = False
        self._elapsed = 0.0
        self._updates: dict[ClientId, events.UpdateAccepted] = {}
        self._lost: set[ClientId] = set()
        self._abandoned = store.last(events.AttemptAbandoned)

    @property
    def version(self) -> str:
        return f"{self._edition}.{self._seq}.{self.state}"

    @property
    def is_study(self) -> bool:
        return "StudyQuestions.job" in self.settings.values

    def is_outdated(self) -> bool:
        return self.store.last(events.AttemptAbandoned) != self._abandoned

    def catch_up(self, deadline: float) -> None:
        """Read at least one page. If the log is not at its end by the deadline, it is "loading"."""
        # Asked before reading, or a run that ended in between would seem to have been killed.
        running, before = is_running(self.store), self._seq
        while True:
            page = self.store.events(*_KINDS, after=self._seq, limit=_PAGE)
            for event in page:
                self._add(event)
                self._seq = event.seq
            if len(page) < _PAGE or time.monotonic() > deadline:
                break
        if self._seq != before:
            self.warnings, self.planned = self.store.warnings(), self.store.planned_rounds()
        if len(page) == _PAGE or self.is_outdated():
            self.state = "loading"
        elif self.finished is not None:
            self.state = self.finished.reason
        elif self.started is None:
            self.state = "waiting"
        else:
            self.state = "interrupted" if not running else "paused" if self._paused else "running"

    def _add(self, event: events.Event) -> None:
        match event:
            case events.UpdateAccepted():
                self._updates[event.client] = event
                if self._worker_starts.includes(event):
                    self.starting.add(event.seq)
            case events.RoundStarted():
                self.newest_round, self._updates = event.round, {}
            case events.RoundCompleted():
                self._complete(event)
            case events.RoundTimed():  # It is exact, but a crash may come before it.
                self.seconds.put(event.round, sum(event.phases.values()))
            case events.UpdateRejected() | events.ClientFailed():
                self._trouble(event)
            case events.StateDamaged() | events.SubscriberFailed():
                self.incidents.add(event)
            case events.CheckpointSaved():
                self.checkpoints[event.round] = event
            case events.CheckpointDeleted():
                self.checkpoints.pop(event.round, None)
            case events.SettingChanged():
                self.courses.add(event)
            case events.PrivacySpent():
                self.privacy = event
                self.epsilon.put(event.round, event.epsilon)
            case events.ModelTested():
                self.first_round = min(self.first_round, event.round)
                self._measure(event.round, event.metrics)
            case events.RunStarted():
                self._start(event)
            case events.RunFinished():
                self.finished = event
            case events.WarningRaised():
                pass  # The store says which of them still hold.
            case _:
                self._command(event)

    def _start(self, event: events.RunStarted) -> None:
        # A fork's log begins with a start that stands for its parent's, but has its own settings.
        fork = self.store.last(events.RunForked)
        if self.started and not (fork and self.started.seq < fork.seq):
            self.actions.append(HostAction.of(event))
        self.settings = LoggedSettings.of(event, self.store.assets())
        self.courses.start(self.settings, max(event.round, fork.round if fork else 0))
        self.started, self.finished, self._paused = event, None, False
        self.population, self._worker_starts = event.clients, WorkerStarts(self.store)

    def _command(self, event: events.Event) -> None:
        if isinstance(event, events.RunConfigured) and not (event.config or event.settings):
            return  # A fork has overruled all of this command of its parent's.
        self.actions.append(HostAction.of(event))
        match event:
            case events.RunConfigured():
                self.courses.add(event)
            case events.ClientsAdded():
                self.population += len(event.clients)
            case events.ClientsRemoved():
                self.population -= len(event.clients)
            case events.RunForked():
                self.fork = event
            case _:
                self._paused = isinstance(event, events.RunPaused)

    def _trouble(self, event: events.UpdateRejected | events.ClientFailed) -> None:
        self.incidents.add(event)
        if (status := trouble_of(event)) != "untested":
            # A stage's messages can fail too. They lose no update that came, and none twice.
            if event.client in self._lost or event.client in self._updates:
                return
            self._lost.add(event.client)
        self.clients[event.client].add(status)
        self.total.add(status)

    def _measure(self, round: int, metrics: Metrics) -> None:
        for split, values in metrics.items():
            if split != "train":
                self.tested.put(round, 1)
            for name, value in values.items():
                # Privacy has its own curve, and the size of a study's answer is no result.
                repeated = self.privacy and name == "epsilon"
                if not (repeated or (self.is_study and name.startswith("words/"))):
                    self.metrics[name][split].put(round, value)

    def _complete(self, event: events.RoundCompleted) -> None:
        round = event.round
        for update, status in paces(self._updates.values(), self.starting):
            self.clients[update.client].add(status, update)
            self.total.add(status, update)
        self._measure(round, event.metrics)
        self.courses.complete(round)
        self.uploaded.put(round, self.total.bytes)
        self.seconds.put(round, event.elapsed - self._elapsed)
        self.left_out.put(round, len(self._lost))
        self.completed, self._elapsed, self._updates, self._lost = round, event.elapsed, {}, set()
        if event.skipped is not None:
            self.incidents.add(event)
