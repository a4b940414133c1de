"""The log, folded as it grows, so that a look at a long run costs only its newest events."""

import time
from collections import defaultdict, deque

from msgspec import Struct

from fedcore import events
from fedcore.clients import ClientId
from fedcore.metrics import Metrics
from fedcore.stores import Store
from fedcore_adapters.dashboard.client_status import Incident, split_error, straggling_above
from fedcore_adapters.dashboard.series import Series

_KINDS = (
    events.RunStarted,
    events.RoundStarted,
    events.UpdateAccepted,
    events.UpdateRejected,
    events.ClientFailed,
    events.RoundCompleted,
    events.CheckpointSaved,
    events.CheckpointDeleted,
    events.SettingChanged,
    events.PrivacySpent,
    events.StateDamaged,
    events.SubscriberFailed,
    events.RunFinished,
    events.WarningRaised,
    events.ModelTested,
    events.RunConfigured,
    events.ClientsAdded,
    events.ClientsRemoved,
)
_PAGE = 5000
_INCIDENTS = 50


class ClientRecord(Struct, gc=False):
    """One client's turns so far."""

    accepted: int = 0
    straggled: int = 0
    rejected: int = 0
    failed: int = 0
    seconds: float = 0.0
    bytes: int = 0


class RunAggregate:
    """It only adds. Once `is_outdated`, recovery has voided events, and a new one must begin."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.seq = 0
        self.starts = 0
        self.started: events.RunStarted | None = None
        self.finished: events.RunFinished | None = None
        self.privacy: events.PrivacySpent | None = None
        self.newest_round = 0
        """The round under way, or else the last one completed."""
        self.completed = 0
        self.elapsed = 0.0
        self.planned: int | None = None
        self.population = 0
        self.metrics: dict[str, dict[str, Series]] = defaultdict(lambda: defaultdict(Series))
        """By name, then split."""
        self.settings: dict[str, Series] = defaultdict(Series)
        self.uploaded, self.seconds, self.left_out, self.epsilon = (Series() for _ in range(4))
        self.clients: dict[ClientId, ClientRecord] = defaultdict(ClientRecord)
        self.total = ClientRecord()
        self.checkpoints: dict[int, events.CheckpointSaved] = {}
        self.incidents: deque[Incident] = deque(maxlen=_INCIDENTS)
        self.warnings: list[events.WarningRaised] = []
        self._updates: list[events.UpdateAccepted] = []
        self._cohort = 0
        self._abandoned = store.last(events.AttemptAbandoned)

    def is_outdated(self) -> bool:
        return self.store.last(events.AttemptAbandoned) != self._abandoned

    def catch_up(self, seconds: float) -> bool:
        """Read on for about this long. Returns whether the end of the log was reached."""
        deadline = time.monotonic() + seconds
        while True:
            page = self.store.events(*_KINDS, after=self.seq, limit=_PAGE)
            for event in page:
                self._add(event)
                self.seq = event.seq
            if len(page) < _PAGE or time.monotonic() > deadline:
                return len(page) < _PAGE

    def _add(self, event: events.Event) -> None:
        match event:
            case events.UpdateAccepted():
                self._updates.append(event)
            case events.RoundStarted():
                self.newest_round, self._cohort, self._updates = event.round, event.cohort, []
            case events.RoundCompleted():
                self._complete(event)
            case events.UpdateRejected() | events.ClientFailed():
                for record in (self.clients[event.client], self.total):
                    record.rejected += isinstance(event, events.UpdateRejected)
                    record.failed += isinstance(event, events.ClientFailed)
                self.incidents.append(Incident.of(event))
            case events.CheckpointSaved():
                self.checkpoints[event.round] = event
            case events.CheckpointDeleted():
                self.checkpoints.pop(event.round, None)
            case events.SettingChanged():
                self.settings[event.name].put(event.round, event.value)
            case events.PrivacySpent():
                self.privacy = event
                self.epsilon.put(event.round, event.epsilon)
            case events.StateDamaged():
                self.incidents.append(Incident(event.round, "recovered", "", event.problem))
            case events.SubscriberFailed():
                texts = split_error(event.error)
                self.incidents.append(Incident(event.round, "subscriber", event.subscriber, *texts))
            case events.ModelTested():
                self._measure(event.round, event.metrics)
            case events.WarningRaised():
                self.warnings = self.store.warnings()
            case events.RunConfigured():
                self.planned = event.settings.get("rounds", self.planned)
            case events.ClientsAdded():
                self.population += len(event.clients)
            case events.ClientsRemoved():
                self.population -= len(event.clients)
            case events.RunStarted():
                self.planned, self.population = event.rounds, event.clients
                self.warnings = self.store.warnings()
                self.started, self.finished, self.starts = event, None, self.starts + 1
            case events.RunFinished():
                self.finished = event

    def _measure(self, round: int, metrics: Metrics) -> None:
        for split, values in metrics.items():
            for name, value in values.items():
                self.metrics[name][split].put(round, value)

    def _complete(self, event: events.RoundCompleted) -> None:
        round, limit = event.round, straggling_above(self._updates)
        for update in self._updates:
            for record in (self.clients[update.client], self.total):
                record.accepted += 1
                record.straggled += update.seconds > limit
                record.seconds += update.seconds
                record.bytes += update.bytes
        self._measure(round, event.metrics)
        for setting in self.settings.values():
            setting.put(round, setting.last)
        self.uploaded.put(round, self.total.bytes)
        self.seconds.put(round, event.elapsed - self.elapsed)
        self.left_out.put(round, self._cohort - event.accepted)
        self.completed, self.elapsed, self._updates = round, event.elapsed, []
        if event.skipped is not None:
            self.incidents.append(Incident(round, "skipped", "", event.skipped))
