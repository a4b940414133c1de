"""The host's commands: checking each, making it durable, and holding the run between rounds."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import EllipsisType
from typing import Any

from msgspec import structs

from fedcore.clients import ClientData, ClientId, Roster, as_client_data
from fedcore.engine import arguments, fingerprint, logged_config
from fedcore.engine.run_config import RunConfig
from fedcore.engine.steering import Command, RoundSetup, Steering, given_values
from fedcore.errors import InvalidInput, UnsoundMix
from fedcore.events import (
    ClientsAdded,
    ClientsRemoved,
    Event,
    RunConfigured,
    RunPaused,
    RunResumed,
)
from fedcore.ports.executor import Session, SupportsNewClients
from fedcore.ports.plan import ENDLESS, ChecksClients
from fedcore.settings import checks
from fedcore.stores.log import EventLog


class RoundGate:
    """The state that the run's thread shares with the host's commands, under the lock `changed`."""

    def __init__(self, *, paused: bool, notify: Callable[[], None]) -> None:
        self.changed = threading.Condition()
        self.begun = self.current = 0
        """`begun` is the newest round that has been prepared. `current` is the one under way, or
        else the last one completed. They differ only when rounds overlap."""
        self.paused = paused
        self.holding = self.over = self.stopping = False
        self._notify = notify

    @property
    def pause_settled(self) -> bool:
        """Whether `pause()` can return: the loop is holding, the run is over, or it was resumed."""
        return self.holding or self.over or not self.paused

    @contextmanager
    def between_rounds(self, *, hold: bool) -> Iterator[None]:
        """With `hold`, wait out a pause. No command is taken inside the block."""
        with self.changed:
            while hold and self.paused and not self.stopping:
                if not self.holding:
                    self.set(holding=True)
                self.changed.wait()
            yield

    def stop(self) -> None:
        """A host's event loop calls this, so it never waits for a command or a policy."""
        self.stopping = True
        if self.paused:
            self.set()

    def set(self, **values: bool) -> None:
        with self.changed:
            vars(self).update(values)
            self.changed.notify_all()
        self._notify()


class Controls:
    """`Run`'s commands as blocking calls, for any thread."""

    def __init__(
        self,
        run_config: RunConfig,
        steering: Steering,
        gate: RoundGate,
        log: EventLog,
        session: Session,
    ) -> None:
        self._run_config = run_config
        self._steering = steering
        self._gate = gate
        self._log = log
        self._session: Session | None = session

    def pause(self, *, wait: bool = True) -> None:
        with (gate := self._gate).changed:
            if not (gate.paused or gate.over):
                self._commit(RunPaused())
                gate.set(paused=True)
            gate.changed.wait_for(lambda: gate.pause_settled or not wait)

    def resume(self) -> None:
        with (gate := self._gate).changed:
            if gate.paused and not gate.over:
                self._commit(RunResumed())
                gate.set(paused=False, holding=False)

    def configure(
        self,
        *,
        config: Mapping[str, Any] | None = None,
        cohort: int | EllipsisType | None = ...,
        server_lr: float | None = None,
        rounds: int | EllipsisType | None = ...,
    ) -> int:
        settings: dict[str, Any] = {}
        for name, count in (("cohort", cohort), ("rounds", rounds)):
            if count is not ...:
                settings[name] = (
                    count if count is None else checks.whole_number(name, count, at_least=1)
                )
        if server_lr is not None:
            settings["server_lr"] = checks.number("server_lr", server_lr, above=0)
        values, tuples = logged_config.as_logged({} if config is None else config)
        if not (settings or values):
            raise InvalidInput(
                "Nothing is to change. Pass config=, cohort=, server_lr= or rounds=."
            )
        with self._next_round() as first:
            if (settings.get("rounds") or first) < (begun := self._gate.begun):
                raise InvalidInput(f"rounds={rounds} is too few: round {begun} has begun.")
            command = configured(self._run_config, first, settings, values)
            self._apply(structs.replace(command, tuples=tuples))
            return first

    def add_clients(self, clients: Mapping[Any, ClientData] | Iterable[ClientId]) -> int:
        names = _names(clients)
        data = clients if isinstance(clients, Mapping) else {}
        data = {name: as_client_data(name, data[name]) for name in data}
        for name, given in data.items():
            arguments.check_trainable(name, given)
        with self._next_round() as first:
            run_config, setup = self._run_config, self._steering.at(first)
            simulated = run_config.setup.clients is not None
            if data and not simulated:
                raise InvalidInput("This run's data is at its sites. Pass their names alone.")
            for name in names:
                if name in setup.roster or name in run_config.test_only:
                    raise InvalidInput(f"{name!r} is a client already. Add it under another name.")
                if name in self._steering.without:
                    raise InvalidInput(f"This fork leaves {name!r} out. Add it under another name.")
                if simulated and not (data or name in setup.added or name in run_config.roster):
                    raise InvalidInput(f"{name!r} has no data. Pass {{{name!r}: ClientData(...)}}.")
            self._apply(ClientsAdded(first, names), data)
            run_config.added.update(data)
            return first

    def remove_clients(self, clients: Iterable[ClientId]) -> int:
        names = _names(clients)
        with self._next_round() as first:
            roster = self._steering.at(first).roster
            if unknown := [name for name in names if name not in roster]:
                fix = checks.did_you_mean(str(unknown[0]), list(map(str, roster[:1000])))
                raise InvalidInput(f"{unknown[0]!r} is no client that trains in this run.{fix}")
            self._apply(ClientsRemoved(first, names))
            return first

    @property
    def pause_settled(self) -> bool:
        return self._gate.pause_settled

    @property
    def is_paused(self) -> bool:
        return self._gate.paused

    def close(self) -> None:
        self._gate.set(over=True)
        self._session = None

    @contextmanager
    def _next_round(self) -> Iterator[int]:
        with self._gate.changed:
            if self._gate.over:
                raise InvalidInput(
                    "The run has ended, so it takes no command. To go on, start it again on its "
                    "run_dir with more rounds."
                )
            yield max(self._gate.begun + 1, self._steering.newest)

    def _apply(self, command: Command, data: Mapping[ClientId, ClientData] = {}) -> None:
        """Check the command, log it, and then let it take effect. A refused one changes nothing."""
        before = self._steering.at(command.first_round)
        after = self._steering.after(before, command, data)
        if isinstance(command, RunConfigured) and command.config:
            setup, own = self._run_config.setup, self._run_config.config(command.first_round)
            setup.task.check(setup.model, {**own, **after.config})
        if after.roster is not before.roster or after.cohort != before.cohort:
            _check_sizes(self._run_config, after)
        if isinstance(command, ClientsAdded) and isinstance(self._session, SupportsNewClients):
            self._session.add_clients(command.clients, data)
        if not isinstance(command, RunConfigured) and self._run_config.folder is not None:
            last = self._steering.after(self._steering.at(ENDLESS), command, data)
            marks = fingerprint.of_clients(self._run_config, last.roster, last.added)
            command = structs.replace(command, fingerprint=marks)
        self._commit(command)
        self._steering.add(command, data)

    def _commit(self, event: Event) -> None:
        self._log.commit(structs.replace(event, round=self._gate.current))


def configured(
    run_config: RunConfig, first_round: int, settings: dict[str, Any], config: dict[str, Any]
) -> RunConfigured:
    keys, given = {*settings, *(f"config.{key}" for key in config)}, given_values(run_config)
    return RunConfigured(first_round, settings, config, {k: given[k] for k in given if k in keys})


def _check_sizes(run_config: RunConfig, setup: RoundSetup) -> None:
    plan, population = run_config.plan, len(setup.roster)
    if plan.protection:
        raise UnsoundMix(
            "The run's privacy budget is accounted for one population and one cohort, so neither "
            "can change. Start a new run with the new ones."
        )
    if not population:
        raise InvalidInput("No client would be left. Add others first, or stop the run.")
    arguments.check_cohort(
        cohort := setup.cohort or population, run_config.settings.quorum, population
    )
    resized = structs.replace(run_config.bare_plan, cohort=setup.cohort, population=population)
    arguments.with_privacy(resized, run_config.privacy)
    for part in (*plan.stages, plan.sampler, plan.strategy.pacing):
        if isinstance(part, ChecksClients):
            part.check_clients(setup.roster, cohort)


def _names(clients: Any) -> list[ClientId]:
    if isinstance(clients, str) or not isinstance(clients, Iterable):
        raise InvalidInput(f"Give the clients in a list or a dict, such as [{clients!r}].")
    if not (names := list(Roster(clients if isinstance(clients, Mapping) else list(clients)))):
        raise InvalidInput("No client is named. Name at least one.")
    return names
