"""Reading whole states: all that a run needs to go on from a round."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.errors import RunDamaged
from fedcore.stores.database import Database, checked
from fedcore.stores.files import TensorFiles
from fedcore.weights import Weights

KEY_BYTES = 32
"""A real site keeps its own state. The log has a key to it, shorter than any packed state."""

SERVER_ROLE = {"weights": "server", "snapshot": "snapshot server"}
"""The role of the file that goes with a file of weights."""


class Snapshot(Struct, frozen=True):
    """All that the next round starts from, but for the clients' states."""

    weights: Weights
    """As tested, checkpointed and returned. Never changed afterwards."""
    server: dict[str, Any]


class SavedStates:
    def __init__(self, database: Database, files: TensorFiles) -> None:
        self._database = database
        self._files = files

    def rounds(self) -> dict[int, str]:
        """Each round that has one, with the role of its weights.

        Where neither the server nor any client keeps state, a checkpoint is a whole state too.
        """
        servers = (self._files.rounds(role) for role in SERVER_ROLE.values())
        stateful = any(servers) or self._database.rows("SELECT 1 FROM client_states LIMIT 1")
        roles = ["checkpoint"] * (not stateful) + [*SERVER_ROLE]
        return {round: role for role in roles for round in self._files.rounds(role)}

    def read(self, round: int, role: str = "weights") -> Snapshot:
        weights = self._files.read(role, round)
        server = self._files.read(SERVER_ROLE.get(role, ""), round)
        if weights is None:
            raise RunDamaged(f"The log names no weights for round {round}.")
        return Snapshot(weights, {} if server is None else states.unflatten(server))

    def client(self, client: ClientId, round: int) -> bytes | None:
        """Its packed state as of the end of `round`."""
        rows = self._database.rows(
            "SELECT digest, body FROM client_states WHERE client = ? AND round = "
            "(SELECT MAX(round) FROM client_states WHERE client = ? AND round <= ?) ORDER BY part",
            *(client, client, round),
        )
        parts = [checked(f"The state of client {client!r}", *row) for row in rows]
        return b"".join(parts) if parts else None

    def clients(self, round: int) -> Iterator[tuple[ClientId, bytes]]:
        query = "SELECT DISTINCT client FROM client_states WHERE round <= ?"
        for (client,) in self._database.rows(query, round):
            if (state := self.client(client, round)) is not None:
                yield client, state

    def are_at_sites(self) -> bool:
        query = "SELECT length(body) FROM client_states WHERE part = 0 LIMIT 1"
        return any(size <= KEY_BYTES for (size,) in self._database.rows(query))
