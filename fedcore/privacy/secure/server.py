"""The server's side of the protocol: a state machine with no I/O.

Call `invite`, `introduce`, `deliver`, `close` and `unmask` in that order. Each takes the replies to
the one before, by party. A client whose reply is missing or malformed has dropped out, and any step
raises `RoundAborted` if too few remain.
"""

import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TypeVar

from msgspec import Struct

from fedcore.errors import RoundAborted
from fedcore.privacy.primitives import Words, agree, new_key
from fedcore.privacy.secure import shamir
from fedcore.privacy.secure.masks import Mask, add_masks, pairwise
from fedcore.privacy.secure.messages import (
    Delivery,
    Envelopes,
    Invitation,
    Message,
    Peers,
    ProtocolError,
    PublicKeys,
    Shares,
    Survivors,
    read,
    write,
)

MessagesByParty = Mapping[int, bytes]
M = TypeVar("M", bound=Message)


class Aggregation(Struct, kw_only=True, dict=True):
    """One round. It holds nothing secret, and only plain values, so it can be put aside."""

    circle: list[int]
    """Bell et al.'s graph: the parties in a random circle, each joined to the nearest others."""
    neighbours: int
    threshold: int
    keys: dict[int, PublicKeys] = {}
    sharers: set[int] = set()
    survivors: set[int] = set()

    @classmethod
    def among(cls, parties: int, threshold: int, neighbours: int | None = None) -> "Aggregation":
        circle = secrets.SystemRandom().sample(range(1, parties + 1), parties)
        return cls(
            circle=circle, neighbours=min(neighbours or parties, parties), threshold=threshold
        )

    def invite(self) -> MessagesByParty:
        self._require(self.circle, "were in the cohort")
        parties = len(self.circle)
        return {
            party: write(Invitation(party, parties, self.threshold))
            for party in sorted(self.circle)
        }

    def introduce(self, replies: MessagesByParty) -> MessagesByParty:
        offered = _readable(replies, PublicKeys, self._places)
        self.keys = {party: keys for party, keys in offered.items() if _usable(keys)}
        self._require(self.keys, "sent their keys")
        return {
            party: write(Peers({peer: self.keys[peer] for peer in self._around(party, self.keys)}))
            for party in self.keys
        }

    def deliver(self, replies: MessagesByParty) -> MessagesByParty:
        posted = {
            party: envelopes.by_recipient
            for party, envelopes in _readable(replies, Envelopes, self.keys).items()
            if envelopes.by_recipient.keys() == self._around(party, self.keys)
        }
        self.sharers = set(posted)
        self._require(posted, "shared their secrets")
        return {
            party: write(
                Delivery({peer: posted[peer][party] for peer in self._around(party, posted)})
            )
            for party in posted
        }

    def close(self, summed: Collection[int]) -> MessagesByParty:
        """`summed` are the parties whose masked words are in the sum."""
        self.survivors = set(summed)
        self._require(summed, "sent an update")
        if not self._connected():
            raise RoundAborted(
                "Dropouts cut the clients into groups, whose separate sums unmasking would show. "
                "Raise SecureAggregation's neighbours."
            )
        return {
            party: write(Survivors(frozenset({party, *self._around(party, self.survivors)})))
            for party in summed
        }

    def unmask(self, words: Words, replies: MessagesByParty) -> None:
        """Turn the sum of the survivors' masked words into that of their plain ones, in place."""
        revealed = _readable(replies, Shares, self.survivors)
        self._require(revealed, "helped to unmask the sum")
        masks = [Mask(self._recover(party, revealed), subtracted=True) for party in self.survivors]
        for dropout in self.sharers - self.survivors:
            # Its neighbours' masks lack their opposites, so add what it would have added.
            if peers := self._around(dropout, self.survivors):
                private = self._recover(dropout, revealed)
                masks += [pairwise(dropout, private, p, self.keys[p].mask) for p in peers]
        add_masks(words, masks)

    def _recover(self, owner: int, revealed: Mapping[int, Shares]) -> bytes:
        shares = {party: r.by_owner[owner] for party, r in revealed.items() if owner in r.by_owner}
        sparse = self.neighbours + 1 < len(self.circle)
        fix = " Raise neighbours, or set dropout in its place." * sparse
        self._require(shares, "gave a share of one client's mask", fix)
        return shamir.join(dict(islice(shares.items(), self.threshold)))

    def _around(self, party: int, among: Collection[int]) -> set[int]:
        circle, place, reach = self.circle, self._places[party], self.neighbours // 2
        near = {circle[(place + step) % len(circle)] for step in range(-reach, reach + 1)}
        return {peer for peer in near if peer != party and peer in among}

    @cached_property
    def _places(self) -> dict[int, int]:
        return {party: place for place, party in enumerate(self.circle)}

    def _connected(self) -> bool:
        unreached = set(self.survivors)
        frontier = [unreached.pop()]
        while frontier and unreached:
            reached = self._around(frontier.pop(), unreached)
            unreached -= reached
            frontier += reached
        return not unreached

    def _require(self, clients: Collection[int], deed: str, fix: str = "") -> None:
        if len(clients) < self.threshold:
            raise RoundAborted(
                f"Secure aggregation has a threshold of {self.threshold} clients, "
                f"but only {len(clients)} {deed}.{fix}"
            )


def _readable(replies: MessagesByParty, kind: type[M], asked: Collection[int]) -> dict[int, M]:
    messages = {}
    for party in sorted(replies):
        if party in asked:
            with suppress(ProtocolError):
                messages[party] = read(replies[party], kind)
    return messages


def _usable(keys: PublicKeys) -> bool:
    """A key of low order would make every neighbour fail, so its owner is dropped instead."""
    try:
        for public in (keys.envelope, keys.mask):
            agree(new_key(), public, b"trial")
    except ValueError:
        return False
    return True
