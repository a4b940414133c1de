"""A site's privacy ledger: what it has released under each local mechanism, over all runs.

Format 1 is the SQLite file `privacy-ledger.sqlite` in the site's `state_dir`, with the format as
its `user_version`. The table `accounts(mechanism, account)` has a row for "ExampleDP" and one for
"LocalDP", once they are used. An account is JSON: `charges` lists a `multiplier`, a `rate` and a
`count` for each kind of release, and `last` has the same for the last turn.

A charge is on disk before its turn begins. A ledger that cannot be read or written stops the site.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import MsgspecError, json

from fedcore.errors import InvalidInput, NewerFormat
from fedcore.privacy.account import Account

FILE = "privacy-ledger.sqlite"
_FORMAT = 1


class Ledger:
    """The accounts in a folder's ledger, or in memory if there is no folder."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / FILE
        self._held: dict[str, Account] = {}

    def read(self) -> dict[str, Account]:
        if self._path is not None and not self._path.exists():
            return {}
        with self.changing() as accounts:
            return accounts

    @contextmanager
    def changing(self) -> Iterator[dict[str, Account]]:
        """The accounts, locked against other processes. Changes are durable once it is left."""
        if self._path is None:
            yield (accounts := dict(self._held))
            self._held = accounts
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, 60, isolation_level=None)) as database:
                before = self._locked(database)
                yield (accounts := dict(before))
                changed = [
                    (n, json.encode(a).decode()) for n, a in accounts.items() - before.items()
                ]
                database.executemany("REPLACE INTO accounts VALUES (?, ?)", changed)
                database.execute("COMMIT")
        except (OSError, sqlite3.Error, MsgspecError) as error:
            raise InvalidInput(
                f"The privacy ledger {self._path} cannot be used: {error}. Nothing is released "
                "without it. Mend the cause, or restore the file from its newest copy."
            ) from None

    def _locked(self, database: sqlite3.Connection) -> dict[str, Account]:
        database.execute("PRAGMA synchronous = EXTRA")
        database.execute("PRAGMA fullfsync = ON")  # On macOS, fsync stops at the drive's cache.
        database.execute("BEGIN IMMEDIATE")
        ((version,),) = database.execute("PRAGMA user_version")
        if version > _FORMAT:
            raise NewerFormat(
                f"The privacy ledger {self._path} has format {version}, and this release reads up "
                f"to format {_FORMAT}. Upgrade fedcore to open it."
            )
        if not version:
            database.execute("CREATE TABLE accounts (mechanism TEXT PRIMARY KEY, account TEXT)")
            database.execute(f"PRAGMA user_version = {_FORMAT}")
        rows = database.execute("SELECT mechanism, account FROM accounts")
        return {name: json.decode(text, type=Account) for name, text in rows}
