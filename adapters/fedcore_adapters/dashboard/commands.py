"""What the host did to a run, in words, and the course of the settings that changed."""

from collections import defaultdict
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from fedcore import events
from fedcore_adapters.dashboard.series import Series
from fedcore_adapters.dashboard.settings import LoggedSettings
from fedcore_adapters.dashboard.view import clipped, listed


class HostAction(NamedTuple):
    round: int
    """The first that it affects."""
    text: str
    changes_training: bool = False

    @classmethod
    def of(cls, event: events.Event) -> "HostAction":
        match event:
            case events.RunConfigured():
                changes = (f"{k} = {v}" for k, v in (event.config | event.settings).items())
                return cls(event.first_round, f"set {listed(changes, 10)}", True)
            case events.ClientsAdded():
                return cls(event.first_round, f"added {listed(event.clients)}", True)
            case events.ClientsRemoved():
                return cls(event.first_round, f"removed {listed(event.clients)}", True)
            case events.RunForked():
                without = f", without {listed(event.without)}" if event.without else ""
                parent = clipped(PurePath(event.parent).name)
                return cls(event.round + 1, f"forked from {parent}{without}", True)
            case events.RunPaused():
                return cls(event.round + 1, "paused")
            case events.RunResumed():
                return cls(event.round + 1, "resumed")
        return cls(event.round + 1, "started again")


class SettingCourses:
    """Each number that a schedule or a command changed, by round."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = defaultdict(Series)
        self._due: list[tuple[int, str, float]] = []
        self._scheduled: set[str] = set()
        self._given: dict[int, LoggedSettings] = {}
        """What each start passed, by its first round."""

    def start(self, given: LoggedSettings, round: int) -> None:
        """A start that passes another value than the last one overrules earlier commands."""
        last = next(reversed(self._given.values()), given)
        for name in list(self.series):
            if last.number(name) != (value := given.number(name)):
                self._due += [] if value is None else [(round + 1, name, value)]
        self._given[round + 1] = given

    def add(self, event: events.SettingChanged | events.RunConfigured) -> None:
        if isinstance(event, events.SettingChanged):
            self._scheduled.add(event.name)
            self._due.append((event.round, event.name, event.value))
            return
        for name, value in (event.config | event.settings).items():
            # A schedule has the last word, and logs what it makes of the command.
            if type(value) in (int, float) and name not in ("rounds", *self._scheduled):
                self._due.append((event.first_round, name, value))

    def complete(self, round: int) -> None:
        for series in self.series.values():
            series.put(round, series.last)
        for _, name, value in (each for each in self._due if each[0] <= round):
            if name not in self.series:
                self._fill_in(name, before=round)
            self.series[name].put(round, value)
        self._due = [each for each in self._due if each[0] > round]

    def _fill_in(self, name: str, before: int) -> None:
        """Until its first change, a setting had the value that each start passed."""
        for first, end in pairwise([*self._given, before]):
            if (value := self._given[first].number(name)) is not None:
                for round in range(first, end):
                    self.series[name].put(round, value)
