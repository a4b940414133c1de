"""What holds in each round: the federation's own settings, and over them the host's commands.

A command is an event with a first round. The settings of any round thus follow from the log and the
federation alone, so a restart, a replay and a fork need no code of their own for commands.
"""

import bisect
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from fedcore.clients import ClientData, ClientId, Roster
from fedcore.engine import fingerprint, logged_config
from fedcore.engine.run_config import RunConfig
from fedcore.errors import InvalidInput
from fedcore.events import ClientsAdded, ClientsRemoved, RunConfigured, RunForked
from fedcore.ports.plan import ENDLESS
from fedcore.ports.policy import Settings
from fedcore.ports.store import EventStore

Command = RunConfigured | ClientsAdded | ClientsRemoved
COMMANDS: tuple[type[Command], ...] = (RunConfigured, ClientsAdded, ClientsRemoved)


class RoundSetup(Struct, frozen=True, kw_only=True):
    rounds: int
    cohort: int | None
    server_lr: float
    config: Mapping[str, Any]
    """The values that replace the federation's own."""
    roster: Roster
    test_clients: Sequence[ClientId] | None
    added: Mapping[ClientId, ClientData]
    """The data that the workers did not start with."""

    def data_of(self, clients: Iterable[ClientId]) -> dict[ClientId, ClientData]:
        return {c: self.added[c] for c in clients if c in self.added} if self.added else {}


class Steering:
    def __init__(self, run_config: RunConfig, store: EventStore) -> None:
        self._run_config = run_config
        self._lock = threading.Lock()
        self._given = given_values(run_config)
        fork = store.last(RunForked)
        self.without = frozenset(fork.without if fork else ())
        """The clients that a fork leaves out."""
        commands, plan = sorted(store.events(*COMMANDS), key=_first_round), run_config.plan
        own = (each for each in commands if fork is None or each.seq > fork.seq)
        self.newest = max(map(_first_round, own), default=0)
        """No new command may hold before this round, or an older one would overrule it."""
        began_with: dict[ClientId, bool] = {}
        for each in commands:
            for client in () if isinstance(each, RunConfigured) else each.clients:
                began_with.setdefault(client, isinstance(each, ClientsRemoved))
        first = RoundSetup(
            rounds=plan.rounds,
            cohort=plan.cohort,
            server_lr=plan.strategy.server_lr,
            config={},
            roster=run_config.roster,
            test_clients=run_config.test_clients,
            added={},
        )
        if began_with:
            early = [client for client, there in began_with.items() if there]
            first = self._with_roster(first, first.roster.changed(early, began_with.keys() - early))
        self._commands: list[tuple[Command, Mapping[ClientId, ClientData]]] = []
        self._setups = [first]
        """The first, and then one after each command."""
        for each in commands:
            names = each.clients if isinstance(each, ClientsAdded) else ()
            data = {name: run_config.added[name] for name in names if name in run_config.added}
            self._setups.append(self.after(self._setups[-1], each, data))
            self._commands.append((each, data))

    def at(self, round: int) -> RoundSetup:
        with self._lock:
            return self._setups[self._place(round)]

    def after(
        self, setup: RoundSetup, command: Command, data: Mapping[ClientId, ClientData] = {}
    ) -> RoundSetup:
        if isinstance(command, ClientsAdded):
            setup = structs.replace(setup, added={**setup.added, **data})
            return self._with_roster(setup, setup.roster.changed(command.clients, ()))
        if isinstance(command, ClientsRemoved):
            return self._with_roster(setup, setup.roster.changed((), command.clients))

        def holds(key: str) -> bool:
            """Until the program passes another value than it did then."""
            return command.replaces.get(key, "") == self._given.get(key, "")

        settings = {key: value for key, value in command.settings.items() if holds(key)}
        if settings.get("rounds", 0) is None:
            settings["rounds"] = ENDLESS
        config = {k: v for k, v in logged_config.as_given(command).items() if holds(f"config.{k}")}
        return structs.replace(setup, **settings, config={**setup.config, **config})

    def add(self, command: Command, data: Mapping[ClientId, ClientData]) -> None:
        """Only a fork can have commands for later rounds, which are its parent's."""
        with self._lock:
            self._commands.insert(place := self._place(command.first_round), (command, data))
            del self._setups[place + 1 :]
            for each in self._commands[place:]:
                self._setups.append(self.after(self._setups[-1], *each))
            self.newest = command.first_round

    def clients_from(self, round: int, last: int = ENDLESS, *, check: bool = True) -> Roster:
        """All that are clients in this round or a later one, with a `check` that each has data."""
        now, given = self.at(round), self._run_config.roster
        later = self._setups[self._place(round) : self._place(last) + 1]
        others = {id(each.roster): each.roster for each in later if each.roster is not now.roster}
        roster = now.roster.changed([c for each in others.values() for c in each], ())
        if check and roster is not given and self._run_config.setup.clients is not None:
            known = self._run_config.added.keys() | self.without
            for client in roster.difference(given):
                if client not in known:
                    raise InvalidInput(
                        f"The client {client!r} takes part in this run, but clients= lacks it, and "
                        "a run's folder keeps no data. Pass it in clients=, or go on in "
                        f"fork(at=..., run_dir=..., without=[{client!r}])."
                    )
        return roster

    def settings(self, round: int, store: EventStore) -> tuple[Settings, Settings]:
        """As they were given, and as the schedules have them."""
        run_config, setup = self._run_config, self.at(round)
        settings = given = Settings(
            config={**run_config.config(round), **setup.config},
            cohort=setup.cohort or len(setup.roster),
            server_lr=setup.server_lr,
        )
        for schedule in run_config.schedules:
            settings = schedule.adjust(settings, round, store)
        cohort = max(run_config.plan.quorum, min(settings.cohort, len(setup.roster)))
        return given, structs.replace(settings, cohort=cohort)

    def _place(self, round: int) -> int:
        return bisect.bisect_right(self._commands, round, key=lambda each: each[0].first_round)

    def _with_roster(self, setup: RoundSetup, roster: Roster) -> RoundSetup:
        run_config, tested = self._run_config, self._run_config.test_clients
        if tested is run_config.roster:
            tested = roster
        elif tested is not None:
            gone = set(run_config.roster.difference(roster))
            tested = [client for client in tested if client not in gone]
            if run_config.tests_all:
                new = {c: data for c, data in setup.added.items() if c in roster}
                having = (c for c, d in new.items() if d.val is not None or d.test is not None)
                tested = sorted([*(client for client in tested if client not in new), *having])
        return structs.replace(setup, roster=roster, test_clients=tested)


def _first_round(command: Command) -> int:
    return command.first_round


def given_values(run_config: RunConfig) -> dict[str, str]:
    """A digest of each value of the federation's that a command can replace."""
    plan = run_config.plan
    values = {"rounds": plan.rounds, "cohort": plan.cohort, "server_lr": plan.strategy.server_lr}
    values |= {f"config.{key}": value for key, value in run_config.config(1).items()}
    return {key: fingerprint.of_value(value) for key, value in values.items()}
