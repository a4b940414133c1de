"""Queries over a run's log. Those that policies use take the same time however long it is."""

import math
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NoReturn, Self, cast

from fedcore import codec
from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.errors import InvalidInput
from fedcore.events import (
    AttemptAbandoned,
    Event,
    ModelTested,
    RoundCompleted,
    RunConfigured,
    RunStarted,
    UpdateAccepted,
    WarningRaised,
)
from fedcore.formats import identifier_of
from fedcore.metrics import Direction, Metrics, Split, check_split, direction_of
from fedcore.ports.store import CheckpointIndex, E, EventStore, S
from fedcore.stores import event_codec, folder
from fedcore.stores.database import Database, checked
from fedcore.stores.files import TensorFiles
from fedcore.stores.metric_table import metric_table
from fedcore.stores.paging import paged
from fedcore.stores.saved_states import KEY_BYTES, SavedStates
from fedcore.weights import Layout, Weights
from fedcore.work import dynamic

CONSTANTS = "fedcore-constants"
"""The asset with the buffers that never travel, in a model that has no frozen parameters."""
REOPENING_CODES = ("run-differs", "fewer-rounds")
"""Warnings about one start of a run, rather than about its rounds."""

_FREQUENT = {"MetricRecorded", "UpdateAccepted"}
_NOT_VOIDED = "seq NOT IN voided"


class Store(EventStore, CheckpointIndex):
    """A run's log and checkpoints, as `result.store`, `run.store` and `open_run` give them.

    Besides the methods below it has those of [`EventStore`][fedcore.ports.store.EventStore]:
    `events`, `last`, `series`, `find_metric`, `find_round`, `fold` and `checkpoints`. Any thread
    may query it, during the run and after.
    """

    def __init__(
        self,
        database: Database,
        path: Path | None,
        files: TensorFiles | None = None,
        role: str = "checkpoint",
    ) -> None:
        self.path = path
        """The run folder, or None for a run in memory."""
        self._database = database
        self._role = role
        self._files = files or TensorFiles(database, path)
        self.states = SavedStates(database, self._files)
        self._folds: dict[Hashable, tuple[int, Any]] = {}
        self._between: dict[int, tuple[int, set[int]]] = {}
        self._folds_since: int | None = None

    def events(
        self, *wanted: type[E], after: int = 0, round: int | None = None, limit: int | None = None
    ) -> list[E]:
        classes = event_codec.by_name(wanted or [Event])
        # "+" rules out the kinds' index: for one round, and where it would mean sorting most rows.
        sorting = len(classes) > 1 and not _FREQUENT.isdisjoint(classes)
        where, arguments = _of_kinds("+kind" if sorting or round is not None else "kind", classes)
        if round is not None:
            where, arguments = f"round = ? AND {where}", [round, *arguments]
        rows = self._database.rows(
            f"SELECT seq, kind, body FROM events WHERE {where} AND seq > ? AND {_NOT_VOIDED} "
            "ORDER BY seq LIMIT ?",
            *arguments,
            after,
            -1 if limit is None else limit,
        )
        found = (event_codec.decode(seq, name, body, classes.get(name)) for seq, name, body in rows)
        return cast(list[E], list(found))

    def count(self, *wanted: type[Event], after: int = 0, through: int = 2**63 - 1) -> int:
        """How many events of these kinds (or all) have a `seq` above `after`, up to `through`."""
        where, arguments = _of_kinds("kind", event_codec.by_name(wanted or [Event]))
        query = (
            f"SELECT COUNT(*) FROM events WHERE {where} AND seq > ? AND seq <= ? AND {_NOT_VOIDED}"
        )
        return int(self._database.value(query, *arguments, after, through))

    def last(self, kind: type[E]) -> E | None:
        where, names = _of_kinds("kind", classes := event_codec.by_name([kind]))
        query = f"SELECT seq, kind, body FROM events WHERE {where} AND {_NOT_VOIDED} ORDER BY seq"
        for seq, name, body in self._database.rows(f"{query} DESC LIMIT 1", *names):
            event = event_codec.decode(seq, name, body, classes.get(name))
            return event if isinstance(event, kind) else None
        return None

    def find_metric(self, name: str, round: int, split: Split = "test") -> float | None:
        check_split(split)
        query = "SELECT value FROM metrics WHERE split = ? AND name = ? AND round = ?"
        rows = self._database.rows(query, split, name, round)
        return _number(rows[0][0]) if rows else None

    def find_round(
        self, name: str, direction: Direction | None = None, split: Split = "test"
    ) -> int | None:
        check_split(split)
        best = "MIN" if direction_of(name, direction) == "lowest" else "MAX"
        found: int | None = self._database.value(
            "SELECT MIN(round) FROM metrics INDEXED BY metrics_by_value "
            "WHERE split = ? AND name = ? AND value = "
            f"(SELECT {best}(value) FROM metrics WHERE split = ? AND name = ?)",
            *(split, name) * 2,
        )
        return found

    def series(self, name: str, split: Split = "test", *, after: int = 0) -> dict[int, float]:
        check_split(split)
        query = (
            "SELECT round, value FROM metrics WHERE split = ? AND name = ? AND round > ? "
            "ORDER BY round"
        )
        return {at: _number(value) for at, value in self._database.rows(query, split, name, after)}

    def fold(
        self, key: Hashable, name: str, split: Split, start: S, step: Callable[[S, int, float], S]
    ) -> S:
        abandoned = self.last(AttemptAbandoned)
        if (since := abandoned.seq if abandoned else None) != self._folds_since:
            self._folds, self._folds_since = {}, since
        state: S
        reached, state = self._folds.get((key, name, split), (0, start))
        for round, value in self.series(name, split, after=reached).items():
            reached, state = round, step(state, round, value)
        self._folds[key, name, split] = reached, state
        return state

    def checkpoints(self) -> list[int]:
        return self._files.rounds(self._role)

    def checkpoints_up_to(self, round: int) -> list[int]:
        return self._files.rounds(self._role, round)

    def checkpoints_between_multiples(self, n: int) -> list[int]:
        with self._database.lock:
            newest, found = self._between.get(n, (-1, set()))
            query = "SELECT round FROM files WHERE role = ? AND round > ?"
            saved = [round for (round,) in self._database.rows(query, self._role, newest)]
            found = {round for round in found.union(saved) if round % n}
            found = {round for round in found if self._files.find(self._role, round)}
            self._between[n] = max([newest, *saved]), found
        return sorted(found)

    def checkpoint_path(self, round: int) -> Path | None:
        """The file of the round's checkpoint, or None if it has none."""
        file = self._files.find("checkpoint", round)
        return None if file is None or self.path is None else self.path / file[0]

    def load(self, round: int, *, as_stored: bool = False) -> Weights:
        """A checkpoint's weights, in the form of `RunResult.weights`, or with `as_stored` in that
        of `RunResult.stored`."""
        weights = self._files.read("checkpoint", round)
        if weights is None:
            raise InvalidInput(
                f"There is no checkpoint of round {round}. The rounds kept are "
                f"{self.checkpoints()}; choose others with checkpointing=."
            )
        return weights if as_stored else self.state_dict(weights)

    def latest(self, *, as_stored: bool = False) -> tuple[int, Weights]:
        """The last completed round and its weights, whatever the checkpointing strategy keeps."""
        while saved := self._files.rounds("weights"):
            # A run that is under way may delete these weights before they are read.
            if (weights := self._files.read("weights", round := saved[-1])) is not None:
                return round, weights if as_stored else self.state_dict(weights)
        raise InvalidInput("The run has saved no weights yet. Let it start first.")

    def snapshots(self) -> list[int]:
        """The rounds whose whole state is kept, so that a fork there needs no replay."""
        return self._files.rounds("snapshot")

    def of_snapshots(self) -> "Store":
        """A view of this store whose `checkpoints()` are the snapshots, for a policy to judge
        them."""
        return Store(self._database, self.path, self._files, "snapshot")

    def kept_weights(self, round: int) -> Weights | None:
        """A round's stored weights from a checkpoint, a snapshot or a recent state, or else
        None."""
        found = (self._files.read(role, round) for role in ("checkpoint", "snapshot", "weights"))
        return next(filter(None, found), None)

    def client_state(self, client: ClientId) -> dict[str, Any]:
        """A client's `Context.state` after the last completed round. A real site's stays at the
        site, so asking for it is an error."""
        return dict(self.state_parts(client).get("user", {}))

    def state_parts(self, client: ClientId, *, readable: bool = True) -> dict[Any, Any]:
        """All of a client's state: the trainer's under `"user"`, and each stage's under its index.

        A real site's is an error, or empty if it need not be `readable`.
        """
        done = self.last(RoundCompleted)
        packed = self.states.client(client, done.round if done else 0)
        if packed is None and not any(e.client == client for e in paged(self, UpdateAccepted)):
            raise InvalidInput(f"No update of a client {client!r} has counted. Check the name.")
        if packed is not None and len(packed) > KEY_BYTES:
            return dict(states.unpack(packed))
        if packed is not None and readable:
            raise InvalidInput(f"The state of {client!r} never leaves its site. See its state_dir.")
        return {}

    def table(self) -> dict[str, list[Any]]:
        """All metrics as columns, for `pandas.DataFrame`.

        The columns are `round`, `split`, `client`, `name`, `value` and `weight`. A row without a
        client has the round's own value, and round 0 is the baseline.
        """
        return metric_table(self)

    def planned_rounds(self) -> int | None:
        """The last round, as the newest start or command set it. None if the run has no end."""
        started = self.last(RunStarted)
        later = self.events(RunConfigured, after=started.seq) if started else []
        lengths = [each.settings["rounds"] for each in later if "rounds" in each.settings]
        return lengths[-1] if lengths else started.rounds if started else None

    def state_dict(self, stored: Weights, layout: Layout | None = None) -> Weights:
        """Turn a round's stored tensors into a `state_dict`, with tied names and constant
        buffers."""
        constants: Weights = {}
        query = "SELECT digest, body FROM assets WHERE name = ?"
        for digest, body in self._database.rows(query, CONSTANTS):
            whole = checked(f"The asset {CONSTANTS!r}", digest, body)
            constants = {n: t.clone() for n, t in codec.decode(whole, max_bytes=None).items()}
        if layout is None and (started := self.last(RunStarted)) is not None:
            layout = started.layout
        return dynamic.state_dict(constants | stored, layout or Layout({}))

    def final_metrics(self) -> Metrics:
        """The last completed round's metrics, with those of a test of its model at the run's
        end."""
        last, tested = self.last(RoundCompleted), self.last(ModelTested)
        if last is None:
            return {}
        return last.metrics | (tested.metrics if tested and tested.round == last.round else {})

    def warnings(self) -> list[WarningRaised]:
        """The run's warnings, one for each cause.

        A warning that a start differed from the stored run is left out if that start completed no
        round and another has followed it.
        """
        found: dict[tuple[str, str], WarningRaised] = {}
        for event in self.events(WarningRaised):
            if event.code in REOPENING_CODES:
                following = self.events(RunStarted, RoundCompleted, after=event.seq, limit=1)
                if following and isinstance(following[0], RunStarted):
                    continue
            found.setdefault((event.code, event.subject), event)
        return list(found.values())

    def assets(self) -> dict[str, bytes]:
        """The small files that were kept with the run, by name."""
        rows = self._database.rows("SELECT name, digest, body FROM assets ORDER BY name")
        return {name: checked(f"The asset {name!r}", digest, body) for name, digest, body in rows}

    def has_writer(self) -> bool:
        """Whether some process is running in the folder now."""
        return self.path is not None and folder.has_writer(self.path)

    def close(self) -> None:
        """Close the log's file. A later query opens it again."""
        self._database.close()

    def __repr__(self) -> str:
        done = self.last(RoundCompleted)
        where = "in memory" if self.path is None else repr(str(self.path))
        kept = self.checkpoints()[-10:]
        return f"Store({where}, rounds={done.round if done else 0}, checkpoints={kept})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A run's store, and so its result, cannot be pickled or copied. Keep result.model and "
            "result.metrics, or give the run a run_dir and read that with open_run()."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def open_run(path: str | os.PathLike[str]) -> Store:
    """Open a run folder for reading, as a [`Store`][fedcore.stores.Store].

    The run may be finished, broken off, or under way in another process. Use the store in a `with`
    block to close its file.
    """
    place = checked_folder(path)
    return Store(Database(place / folder.LOG), place)


def checked_folder(path: str | os.PathLike[str]) -> Path:
    place = Path(path).expanduser().resolve()
    if folder.run_id(place) is None:
        why = f"it has no {folder.MARKER}" if place.exists() else "it does not exist"
        raise InvalidInput(f"{path} is not a run folder: {why}. Name a federation's run_dir.")
    return place


def _of_kinds(column: str, classes: dict[str, type[Event]]) -> tuple[str, list[Any]]:
    if identifier_of(Event) in classes:
        return "TRUE", []
    return f"{column} IN ({', '.join('?' * len(classes))})", list(classes)


def _number(value: float | None) -> float:
    return math.nan if value is None else value  # SQLite stores NaN as NULL.
