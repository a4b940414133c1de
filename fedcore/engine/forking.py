"""A new run that begins after a past round of another. The parent is only ever read."""

import secrets
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.engine import identity, replay
from fedcore.engine.algorithm import AGGREGATOR, PACING
from fedcore.engine.controls import configured
from fedcore.engine.job_scheduler import StopRequested
from fedcore.engine.recording import Recording
from fedcore.engine.recovery import first_snapshot
from fedcore.engine.run_config import Past, RunConfig
from fedcore.engine.steering import COMMANDS, Steering
from fedcore.errors import InvalidInput, RunFailed, RunMismatch, UnsoundMix
from fedcore.events import Event, PrivacySpent, RunConfigured, RunForked, WarningRaised
from fedcore.ports.jobs import Notice
from fedcore.ports.plan import Plan
from fedcore.settings import checks
from fedcore.stores import Store, open_run, run_id
from fedcore.stores.saved_states import KEY_BYTES, Snapshot
from fedcore.stores.store import REOPENING_CODES
from fedcore.weights.modules import layout_of
from fedcore.work.attributes import same_values


class Fork:
    """Checks at once that a fork can be made, and builds its past when the fork first starts."""

    def __init__(
        self,
        parent: RunConfig,
        child: RunConfig,
        *,
        at: int,
        without: Iterable[ClientId],
        server_lr: float | None,
        changed: set[str],
    ) -> None:
        """`changed` names the settings that the fork is given, each key of `config` apart."""
        if isinstance(without, str) or not isinstance(without, Iterable):
            raise InvalidInput(f"without= takes a list of clients, such as [{without!r}].")
        if "task" in changed:
            changed = changed | {f"config.{key}" for key in _task_changes(parent, child)}
        self._parent, self._child, self._changed = parent, child, changed
        self._at = at = checks.whole_number("at", at, at_least=0)
        self._server_lr = (
            None if server_lr is None else checks.number("server_lr", server_lr, above=0)
        )
        with closing(replay.open_own(parent, "fork()")) as store:
            assert parent.folder is not None
            self._parent_id = run_id(parent.folder) or ""
            steering = Steering(parent, store)
            known = steering.clients_from(at + 1, check=False)
            for client in (without := checks.plain(list(without))):
                if client not in child.roster and client not in known:
                    raise InvalidInput(f"without= names {client!r}, which is no client of the run.")
            self._without = sorted({*without, *steering.without})
            rounds = child.plan.rounds if "rounds" in changed else steering.at(at + 1).rounds
            given = {name.partition(".")[0] for name in changed} | {"without" * bool(without)}
            self._unused = sorted(given & _OF_TRAINING) if rounds <= at else []
            if "rounds" in changed and child.plan.rounds < at:
                raise InvalidInput(f"rounds counts from the parent's start. Pass {at} or more.")
            _check_settings(parent, child, at)
            if not self._exists():
                self._nearest_state(store, Recording(store, parent.plan, at))

    def __call__(self, stop: threading.Event) -> Past:
        parent, at = self._parent, self._at
        with closing(replay.open_own(parent, "fork()")) as store:
            first = self._nearest_state(store, Recording(store, parent.plan, at))
            known = first in store.states.rounds()
            # A start that was not kept is taken on trust only if the first round bears it out.
            last = at if known else max(at, min(replay.last_round(store), 1))
            recording = Recording(store, parent.plan, last)
            recording.cancelled = stop
            past = replay.run_again(parent, store, recording, first)
            if stop.is_set():
                raise StopRequested
            if recording.first_difference is not None:
                raise RunMismatch(
                    f"Round {at} of {parent.folder} cannot be rebuilt, since round "
                    f"{recording.first_difference} comes out differently now. {recording.cause} "
                    f"These rounds need no replay: {sorted(store.states.rounds())[-20:]}."
                )
            if past.round > at:
                past = replay.saved_past(parent, store, at)
            places = _places(parent.plan, self._child.plan)
            clients = [(client, _remapped(state, places)) for client, state in past.clients]
            if known and first not in store.states.rounds():
                raise RunFailed(
                    f"The run in {parent.folder} moved on while it was read. Fork again."
                )
            return Past(
                round=at,
                snapshot=_server_state(past.snapshot, places),
                clients=clients,
                history=past.history,
                lasting=list(self._lasting(store)),
                notices=(
                    *(() if known or recording.checked else (_UNCHECKED,)),
                    *self._without_effect(past.snapshot),
                ),
            )

    def _without_effect(self, start: Snapshot) -> Iterator[Notice]:
        if self._unused:
            yield Notice(
                "fork-setting-unused",
                f"The run ends with round {self._at}, so the fork trains nothing, and what it is "
                f"given has no effect: {', '.join(self._unused)}. Give it more rounds.",
                "rounds",
            )
        if "model" in self._changed and not self._at:
            own = first_snapshot(self._child.setup).weights
            if any(n in own and not same_values(own[n], t) for n, t in start.weights.items()):
                yield Notice(
                    "fork-setting-unused",
                    "A fork begins with its parent's weights, even at round 0, so those of its own "
                    "model are not used. To begin with them, start a new run.",
                    "model",
                )

    def _exists(self) -> bool:
        """Whether the fork's folder holds it already. Any other run there is refused."""
        if (folder := self._child.folder) is None or run_id(folder) is None:
            return False
        with open_run(folder) as store:
            if not store.states.rounds():
                return False
            fork, rate = (
                store.last(RunForked),
                Steering(self._child, store).at(self._at + 1).server_lr,
            )
        origin = fork and (fork.parent_id, fork.round, fork.without)
        if origin == (self._parent_id, self._at, self._without) and self._server_lr in (None, rate):
            return True
        raise InvalidInput(f"{folder} holds another run. Give the fork a new run_dir.")

    def _nearest_state(self, store: Store, recording: Recording) -> int:
        first, last, at = replay.first_round(store), replay.last_round(store), self._at
        if not first <= at <= last:
            fix = " For an earlier one, fork its parent." * (at < first)
            raise InvalidInput(f"at={at}, but the run has the rounds {first} to {last}.{fix}")
        whole = sorted(store.states.rounds())
        if store.states.are_at_sites() and self._child.setup.clients is not None:
            whole = []  # A simulation must make the clients' states anew.
        start = max([first, *(r for r in whole if r <= at and recording.can_start_after(r))])
        stages = [list(map(type, each.plan.stages)) for each in (self._parent, self._child)]
        if start and store.states.are_at_sites() and stages[0] != stages[1]:
            raise InvalidInput(
                "The sites keep the states of the parent's stages, so the fork must have the same "
                "ones. Keep them, or fork at 0."
            )
        if start < at:
            more = f" Fork at one of {whole[-20:]}, or keep more rounds with snapshots=."
            replay.refuse_secret(self._parent, f"Round {at} cannot be rebuilt", more)
        return start

    def _lasting(self, store: Store) -> Iterator[Event]:
        """The parent's commands, warnings and privacy charges that hold in the fork, and
        `RunForked`.

        Later commands hold too, unless the fork is given that setting.
        """
        at = self._at
        for command in store.events(*COMMANDS):
            command = structs.replace(command, round=min(command.round, at))
            if isinstance(command, RunConfigured):
                settings = {k: v for k, v in command.settings.items() if k not in self._changed}
                kept = {} if "config" in self._changed else command.config
                config = {k: v for k, v in kept.items() if f"config.{k}" not in self._changed}
                yield structs.replace(command, settings=settings, config=config)
            elif "clients" not in self._changed:
                yield command
        if self._server_lr:
            rate = configured(self._child, at + 1, {"server_lr": self._server_lr}, {})
            yield structs.replace(rate, round=at)
        for warning in store.events(WarningRaised):
            if 0 < warning.round <= at and warning.code not in REOPENING_CODES:
                yield warning
        # Rounds after the fork's were released as well, so all that was spent stays spent.
        charges = store.events(PrivacySpent)
        yield from (each for each in charges[:-1] if each.round <= at)
        yield from (structs.replace(each, round=min(each.round, at)) for each in charges[-1:])
        parent = str(self._parent.folder)
        yield RunForked(parent, self._parent_id, self._without, secrets.token_hex(16), round=at)


_OF_TRAINING = {"config", "server_lr", "cohort", "strategy", "sampler", "compression", "schedules"}
_OF_TRAINING |= {"task", "seed", "without"}
_UNCHECKED = Notice(
    "fork-unchecked",
    "The parent kept neither its starting weights, nor digests, nor a loss, so nothing shows that "
    "the fork has its past. Build the model from the seed that it had, or fork its last round.",
)


def _task_changes(parent: RunConfig, child: RunConfig) -> list[str]:
    """The fields in which two tasks differ. A `config` of the same name would overrule each."""
    tasks = parent.setup.task, child.setup.task
    old, new = (structs.asdict(task) if isinstance(task, Struct) else {} for task in tasks)
    described = partial(identity.describe_part, "")
    return [key for key, value in new.items() if described(value) != described(old.get(key))]


def _check_settings(parent: RunConfig, child: RunConfig, at: int) -> None:
    if child.folder == parent.folder:
        raise InvalidInput("A fork never changes its parent. Give it another run_dir.")
    before, also = parent.setup.terms.layout, child.settings.also_federate
    local = before.having("local").__contains__
    # More tensors may travel, and others may stay local.
    now = layout_of(child.setup.model, local, also, within=before.tensors)
    if difference := before.difference(now):
        raise RunMismatch(f"A fork needs its parent's model, but {difference}.")
    old, new = _privacy(parent.plan), _privacy(child.plan)
    if old != new and (old or at):
        key = min(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
        raise UnsoundMix(
            "A fork's privacy is accounted together with its parent's, so only epsilon may differ, "
            f"but {key} is {new.get(key)!r}, not {old.get(key)!r}. Keep privacy=, the cohort and "
            "the number of clients, or start a new run."
        )


def _privacy(plan: Plan) -> dict[str, Any]:
    described = (identity.describe_part("privacy", plan.protection)).items()
    return {key: value for key, value in described if not key.endswith(".epsilon")}


def _places(parent: Plan, child: Plan) -> dict[Any, Any]:
    """Map each of the parent's stages to the fork's stage of its class, which inherits its
    state."""
    places: dict[Any, Any] = {"user": "user"}
    for new, stage in enumerate(child.stages):
        alike = (old for old, each in enumerate(parent.stages) if type(each) is type(stage))
        if (old := next((old for old in alike if old not in places), None)) is not None:
            places[old] = new
    for place, role in ((PACING, "pacing"), (AGGREGATOR, "aggregator")):
        if type(getattr(parent.strategy, role)) is type(getattr(child.strategy, role)):
            places[place] = place
    return places


def _moved(parts: Mapping[Any, Any], places: Mapping[Any, Any]) -> dict[Any, Any]:
    return {places[old]: part for old, part in parts.items() if old in places}


def _server_state(snapshot: Snapshot, places: Mapping[Any, Any]) -> Snapshot:
    server = snapshot.server | {"states": _moved(snapshot.server.get("states", {}), places)}
    if PACING not in places:
        server.pop("older", None)
    return Snapshot(snapshot.weights, {key: value for key, value in server.items() if value})


def _remapped(packed: bytes, places: Mapping[Any, Any]) -> bytes:
    if len(packed) <= KEY_BYTES:
        return packed
    parts = states.unpack(packed)
    kept = all(places.get(owner) == owner for owner in parts)
    return packed if kept else states.pack(_moved(parts, places), exact=True)
