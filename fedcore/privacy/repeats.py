"""Under a key, a round that a crash abandoned runs again with the same random numbers.

It may only repeat what it released before, which costs nothing. The log knows a round's draw and
its release by marks, which say nothing to one who lacks the key.
"""

from fedcore.errors import RoundAborted
from fedcore.events import PrivacySpent
from fedcore.ports.stage import ServerContext
from fedcore.ports.store import EventStore
from fedcore.privacy.randomness import KeyDeriver, salt_of
from fedcore.weights import Weights, weights_sha256


class Repeats:
    def __init__(self, deriver: KeyDeriver | None) -> None:
        self._deriver = deriver if deriver and deriver.repeatable else None

    def mark(self, *of: int | str) -> str:
        return self._deriver.key("mark", *of)[:16].hex() if self._deriver else ""

    def mark_of(self, weights: Weights) -> str:
        """Where the clients release, the weights that they start from stand for the release."""
        return self.mark(weights_sha256(weights)) if self._deriver else ""

    def marks(self, server: ServerContext, release: str) -> dict[str, str]:
        """For the details of this round's charge."""
        draw = self.mark(server.round, *salt_of(server.store))
        return {"draw": draw, "release": release} if self._deriver else {}

    def earlier(self, round: int, store: EventStore) -> PrivacySpent | None:
        """The charge of the last attempt at this round under this key."""
        if self._deriver is None:
            return None
        draw, charges = self.mark(round, *salt_of(store)), store.events(PrivacySpent, round=round)
        return next((each for each in reversed(charges) if each.details.get("draw") == draw), None)

    def of(self, server: ServerContext, release: str) -> PrivacySpent | None:
        """The charge that this release repeats, if any. It raises if the release has changed."""
        earlier = self.earlier(server.round, server.store)
        if earlier is not None and earlier.details["release"] != release:
            raise RoundAborted(
                "An abandoned attempt at this round had the same key and another sum, "
                "so this one is not released."
            )
        return earlier
