"""Committing a round: files first, then the log, and deletions last.

1. The round's files are written and synced, and so is their folder.
2. One transaction appends `RoundCompleted` and names those files. This is the commit point. Client
   states that were written earlier count from here.
3. The states before the previous round's are deleted.
4. A new checkpoint is synced, then logged together with the deletions, and only then are files
   removed. Snapshots follow in the same way.

A file belongs to the run once the log names it. Names are never used twice, so nothing that the log
names is ever overwritten, and a file that it does not name is a leftover.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import xxhash

from fedcore.codec import states
from fedcore.events import CheckpointDeleted, CheckpointSaved, Event, RoundCompleted
from fedcore.stores import disk
from fedcore.stores.client_states import ClientStates
from fedcore.stores.database import Database, Statement, checked
from fedcore.stores.files import FILE_NAME, TensorFiles
from fedcore.stores.log import EventLog
from fedcore.stores.saved_states import SERVER_ROLE, SavedStates, Snapshot
from fedcore.weights import Weights

_STATE_ROLES = "role IN ('weights', 'server')"


class RoundCommitter:
    def __init__(
        self, database: Database, files: TensorFiles, log: EventLog, checkpoints: Path | None
    ) -> None:
        """`checkpoints` is their folder; None in a run without one."""
        self._saved = SavedStates(database, files)
        self.clients = ClientStates(database, log, self._saved)
        self._database = database
        self._files = files
        self._log = log
        self._root = files.root
        self._checkpoints = checkpoints
        # Each start logs something before it writes a file, so this differs for each.
        self._attempt = log.head

    def saved_rounds(self) -> list[int]:
        """The rounds that a run can resume from, newest first."""
        return self._files.rounds("weights")[::-1]

    def restore(self, round: int) -> Snapshot:
        """The round's snapshot, or `RunDamaged` if any of its state fails its digest."""
        query = "SELECT client, digest, body FROM client_states WHERE rowid = ?"
        for (row,) in self._database.rows("SELECT rowid FROM client_states WHERE round = ?", round):
            ((client, digest, body),) = self._database.rows(query, row)
            checked(f"The state of client {client!r}", digest, body)
        return self._saved.read(round)

    def keep_assets(self, assets: Mapping[str, bytes]) -> list[Statement]:
        statement = "INSERT OR REPLACE INTO assets VALUES (?, ?, ?)"
        return [(statement, (n, xxhash.xxh3_128_hexdigest(b), b)) for n, b in assets.items()]

    def forget_unfinished_start(self) -> None:
        """A fork may have been cut short while it copied its past."""
        self._log.abandon_after(0)
        if self._database.rows("SELECT 1 FROM client_states LIMIT 1"):
            self._log.commit(also=[("DELETE FROM client_states", ())])

    def begin(self, round: int, snapshot: Snapshot, events: Sequence[Event] = ()) -> None:
        """Make the state that the run starts from durable. It stays, for replays and forks."""
        changes = self._write_state(round, snapshot)
        if self._root is not None:
            changes += [self._link(round, row[1], row[0], *row[3:]) for _, row in changes]
        self._commit(events, changes, [])

    def complete(self, round: int, snapshot: Snapshot, event: RoundCompleted) -> None:
        if self._root is None:  # Such a run is never resumed.
            snapshot = Snapshot(snapshot.weights, {})
        changes = self._write_state(round, snapshot) + metric_rows(event)
        # The state before this one stays, to fall back on if this one is damaged.
        oldest = round if self._root is None else round - 1
        query = f"SELECT path FROM files WHERE {_STATE_ROLES} AND round < ?"
        outdated = [path for (path,) in self._database.rows(query, oldest)]
        self._commit([event], changes + self.clients.pruning(oldest), outdated)

    def snapshot(self, round: int, *, save: bool, delete: Iterable[int]) -> None:
        """Keep the whole state of `round`, which just completed, and let other rounds' go."""
        query = "SELECT role, path, bytes, digest FROM files WHERE role IN (?, ?) AND round = ?"
        changes: list[Statement] = []
        if save and self._files.find("snapshot", round) is None:
            rows = self._database.rows(query, "weights", SERVER_ROLE["weights"], round)
            changes = [self._link(round, *row) for row in rows]
        roles = ("snapshot", SERVER_ROLE["snapshot"])
        unwanted = [row[1] for each in delete for row in self._database.rows(query, *roles, each)]
        if changes or unwanted:
            self._commit([], changes, unwanted)
        if unwanted:
            self._log.commit(also=self.clients.pruning_after_snapshots())

    def _link(self, round: int, role: str, source: str, size: int, digest: str) -> Statement:
        server = role != "weights"
        path = f"state/{self._stem(round)}.snapshot{'.server' * server}.fct"
        self._files.duplicate(source, path)
        role = SERVER_ROLE["snapshot"] if server else "snapshot"
        return _file_row(path, role, round, disk.Written(size, digest))

    def _write_state(self, round: int, snapshot: Snapshot) -> list[Statement]:
        changes = [self._write("weights", round, f"{self._stem(round)}.fct", snapshot.weights)]
        if snapshot.server:
            name = f"{self._stem(round)}.server.fct"
            changes.append(self._write("server", round, name, states.flatten(snapshot.server)))
        if self._root is not None:
            disk.sync_folder(self._root / "state")
        return changes

    def checkpoint(
        self, round: int, *, save: bool, delete: Iterable[int], default: str = ""
    ) -> None:
        """Keep the weights of `round`, which just completed, and then let other rounds' go."""
        events: list[Event] = []
        changes: list[Statement] = []
        if save and self._files.find("checkpoint", round) is None:
            path, written = self._duplicate(round)
            changes.append(_file_row(path, "checkpoint", round, written))
            events.append(
                CheckpointSaved(written.bytes, path if self._root else None, default, round=round)
            )
        unwanted = {each: self._files.find("checkpoint", each) for each in sorted(delete)}
        events += [CheckpointDeleted(round=each) for each, file in unwanted.items() if file]
        if events:
            self._commit(events, changes, [file[0] for file in unwanted.values() if file])

    def sweep(self) -> None:
        """Remove what a crash left behind: files of ours that the log does not name."""
        if self._root is None or self._checkpoints is None:
            return
        named = {self._root / path for (path,) in self._database.rows("SELECT path FROM files")}
        # A folder outside the run's may also serve a copy of the run.
        inside = [self._checkpoints] if self._checkpoints.is_relative_to(self._root) else []
        for place in (self._root / "state", *inside):
            for path in list(place.glob("round-*")):
                if FILE_NAME.fullmatch(path.name) and path not in named:
                    path.unlink(missing_ok=True)

    def _stem(self, round: int) -> str:
        return f"round-{round:06}-{self._attempt}"

    def _write(self, role: str, round: int, name: str, tensors: Weights) -> Statement:
        path = f"state/{name}"
        return _file_row(path, role, round, self._files.write(path, tensors))

    def _duplicate(self, round: int) -> tuple[str, disk.Written]:
        file = self._files.find("weights", round)
        assert file is not None
        target = (self._checkpoints or Path()) / f"{self._stem(round)}.fct"
        if self._root is not None and target.is_relative_to(self._root):
            target = target.relative_to(self._root)
        self._files.duplicate(file[0], target.as_posix())
        return target.as_posix(), file[1]

    def _commit(
        self, events: Sequence[Event], changes: list[Statement], unwanted: list[str]
    ) -> None:
        forgetting: list[Statement] = [("DELETE FROM files WHERE path = ?", (p,)) for p in unwanted]
        self._log.commit(*events, also=changes + forgetting)
        self._files.delete(unwanted)


def metric_rows(event: RoundCompleted) -> list[Statement]:
    return [
        ("INSERT INTO metrics VALUES (?, ?, ?, ?)", (split, name, event.round, value))
        for split, values in event.metrics.items()
        for name, value in values.items()
    ]


def _file_row(path: str, role: str, round: int, written: disk.Written) -> Statement:
    row = (path, role, round, written.bytes, written.digest)
    return "INSERT INTO files VALUES (?, ?, ?, ?, ?)", row
