"""Each client's state, kept in the log's database so that it commits with its round."""

import xxhash

from fedcore.clients import ClientId
from fedcore.stores.database import Database, Statement
from fedcore.stores.log import EventLog
from fedcore.stores.saved_states import SavedStates

_PART = 64 << 20  # SQLite refuses a value above 1 GB.
_BUFFERED = 16 << 20


class ClientStates:
    """A row counts once its round completes. Recovery deletes those of an abandoned one."""

    def __init__(self, database: Database, log: EventLog, saved: SavedStates) -> None:
        self._saved = saved
        self._log = log
        self._any = bool(database.rows("SELECT 1 FROM client_states LIMIT 1"))
        self._unwritten: list[Statement] = []
        self._size = 0

    def get(self, client: ClientId, round: int) -> bytes | None:
        """The client's state as of the end of `round`."""
        return self._saved.client(client, round) if self._any else None

    def put(self, client: ClientId, round: int, state: bytes) -> None:
        for part, start in enumerate(range(0, len(state) or 1, _PART)):
            body = state[start : start + _PART]
            row = (client, round, part, xxhash.xxh3_128_hexdigest(body), body)
            self._unwritten.append(("INSERT INTO client_states VALUES (?, ?, ?, ?, ?)", row))
        self._any = True
        self._size += len(state)
        if self._size > _BUFFERED:
            self._write()

    def settle(self, round: int, *, counts: bool) -> None:
        """The round's training is over: keep its states for `get`, or roll them back."""
        if not counts and self._any:
            self._unwritten = [("DELETE FROM client_states WHERE round = ?", (round,))]
        self._write()

    def pruning(self, oldest: int) -> list[Statement]:
        """Delete what no snapshot needs, and no recovery, which goes back to `oldest` at most."""
        superseded = (
            "DELETE FROM client_states WHERE +round < ?1 "
            "AND client IN (SELECT client FROM client_states WHERE round = ?1) AND +round > "
            "(SELECT IFNULL(MAX(round), -1) FROM files WHERE role = 'snapshot' AND round < ?1)"
        )
        return [(superseded, (oldest,))] if self._any else []

    def pruning_after_snapshots(self) -> list[Statement]:
        """Delete the states that only snapshots needed which are now gone."""
        unneeded = (
            "DELETE FROM client_states AS old WHERE NOT EXISTS (SELECT 1 FROM files "
            "WHERE role IN ('snapshot', 'weights') AND files.round >= old.round AND NOT EXISTS ("
            "SELECT 1 FROM client_states AS new WHERE new.client = old.client "
            "AND new.round > old.round AND new.round <= files.round))"
        )
        return [(unneeded, ())] if self._any else []

    def _write(self) -> None:
        if self._unwritten:
            self._log.commit(also=self._unwritten)
        self._unwritten, self._size = [], 0
