"""The two state machines, with a loop for a network."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack, structs

from fedcore.errors import RoundAborted
from fedcore.privacy.secure import shamir
from fedcore.privacy.secure.client import Participant
from fedcore.privacy.secure.messages import (
    Delivery,
    Envelopes,
    ProtocolError,
    PublicKeys,
    Shares,
    Survivors,
    read,
    write,
)
from fedcore.privacy.secure.server import Aggregation

KEYS, ENVELOPES, UPDATE, SHARES, NEVER = range(5)


class Round:
    """`leaves` is the phase from which a seat is silent; `damage` rewrites its replies."""

    def __init__(self, parties, threshold, neighbours=None, leaves=None, damage=None, size=8):
        self.server = Aggregation.among(parties, threshold, neighbours)
        self.memories = {party: {} for party in range(1, parties + 1)}
        self.clients = {party: Participant(memory) for party, memory in self.memories.items()}
        self.plain = {
            party: np.arange(size, dtype=np.uint64) + 1000**party % 2**60 for party in self.clients
        }
        self.leaves, self.damage = leaves or {}, damage or {}
        self.received, self.masked, self.secrets = [], {}, {}

    def present(self, messages, phase):
        return [
            (s, message) for s, message in messages.items() if self.leaves.get(s, NEVER) > phase
        ]

    def ask(self, messages, phase):
        replies = {}
        for party, message in self.present(messages, phase):
            with suppress(ProtocolError):
                reply = self.clients[party].answer(message)
                replies[party] = self.damage.get((party, phase), lambda same: same)(reply)
        self.received += replies.values()
        return replies

    def deliveries(self):
        keys = self.ask(self.server.invite(), KEYS)
        self.secrets = {party: msgpack.decode(self.memories[party]["secrets"]) for party in keys}
        return self.server.deliver(self.ask(self.server.introduce(keys), ENVELOPES))

    def upload(self):
        for party, delivery in self.present(self.deliveries(), UPDATE):
            with suppress(ProtocolError):
                self.clients[party].mask(words := self.plain[party].copy(), delivery)
                self.masked[party] = words
                self.received.append(words.tobytes())
        return self

    def finish(self):
        self.shares = self.ask(self.server.close(self.masked), SHARES)
        self.server.unmask(total := sum(self.masked.values()), self.shares)
        return total.tolist()

    def sum_of(self, parties):
        return sum(self.plain[party] for party in parties).tolist()


@settings(max_examples=100)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 4, 4, 4]), min_size=2, max_size=8), st.integers(2, 4))
def test_any_dropouts_give_the_exact_sum_or_an_abort(phases, threshold):
    leaves = dict(enumerate(phases, 1))
    this = Round(len(phases), threshold, leaves=leaves)
    survivors = [party for party, phase in leaves.items() if phase > UPDATE]
    if phases.count(NEVER) < threshold:
        with pytest.raises(RoundAborted, match=f"threshold of {threshold}"):
            this.upload().finish()
    else:
        assert this.upload().finish() == this.sum_of(survivors)
        # Of each client's two secrets, the server can now rebuild one, and never the other.
        revealed = {party: read(reply, Shares).by_owner for party, reply in this.shares.items()}
        for owner in (party for party, phase in leaves.items() if phase > ENVELOPES):
            secret = shamir.join({party: shares[owner] for party, shares in revealed.items()})
            assert secret == this.secrets[owner]["own_mask" if owner in survivors else "mask_key"]

    seen = b"".join([*this.received, msgpack.encode(this.server)])
    assert not any(word.tobytes() in seen for words in this.plain.values() for word in words)
    for kept in this.secrets.values():
        assert not any(kept[name] in seen for name in ("own_mask", "mask_key", "envelope_key"))


@settings(max_examples=30)
@given(st.dictionaries(st.integers(1, 14), st.integers(KEYS, SHARES), max_size=6))
def test_a_sparse_graph_is_exact_too_and_always_bears_two_dropouts(leaves):
    this = Round(14, threshold=3, neighbours=4, leaves=leaves)
    try:
        assert this.upload().finish() == this.sum_of(this.masked)
    except RoundAborted:
        assert len(leaves) > 2


def test_in_a_sparse_graph_each_client_deals_with_its_neighbours_only():
    deliveries = Round(14, threshold=3, neighbours=4).deliveries()
    assert {len(read(note, Delivery).by_sender) for note in deliveries.values()} == {4}


def test_a_graph_cut_in_two_is_not_unmasked():
    this = Round(8, threshold=2, neighbours=2)
    this.leaves = {this.server.circle[0]: UPDATE, this.server.circle[4]: UPDATE}
    with pytest.raises(RoundAborted, match="separate sums"):
        this.upload().finish()


def test_masks_cover_a_long_vector_without_repeating():
    this = Round(3, 2, size=40_000).upload()
    assert len(np.unique(this.masked[1] - this.plain[1])) == 40_000
    assert this.finish() == this.sum_of([1, 2, 3])


def test_a_client_reveals_shares_once():
    client = Round(4, 3).upload().clients[1]
    client.answer(write(Survivors(frozenset({1, 2, 3, 4}))))
    with pytest.raises(ProtocolError, match="out of turn"):
        client.answer(write(Survivors(frozenset({1, 2, 3}))))


@pytest.mark.parametrize(
    ("parties", "complaint"),
    [({1, 2}, "Only 2"), ({1, 77, 78}, "Only 1"), ({2, 3, 4}, "calls it a dropout")],
)
def test_a_client_reveals_nothing_for_too_few_survivors(parties, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        Round(4, 3).upload().clients[1].answer(write(Survivors(frozenset(parties))))


def test_a_client_masks_one_update_and_only_in_company():
    this = Round(4, 3)
    delivery, client, words = this.deliveries()[1], this.clients[1], this.plain[1]
    with pytest.raises(ProtocolError, match="Only 1"):
        client.mask(words, write(Delivery({})))
    client.mask(words, delivery)
    with pytest.raises(ProtocolError, match="out of turn"):
        client.mask(words, delivery)


def low_order_key(reply):
    return write(structs.replace(read(reply, PublicKeys), mask=bytes(32)))


def unreadable_envelopes(reply):
    return write(Envelopes(dict.fromkeys(read(reply, Envelopes).by_recipient, b"?" * 94)))


@pytest.mark.parametrize(
    ("phase", "damage", "counted"),
    [
        (KEYS, lambda reply: b"", [2, 3, 4]),
        (KEYS, lambda reply: b"\x02" + reply[1:], [2, 3, 4]),
        (KEYS, low_order_key, [2, 3, 4]),
        (ENVELOPES, lambda reply: reply[:-3], [2, 3, 4]),
        (ENVELOPES, lambda reply: write(Envelopes({})), [2, 3, 4]),
        (SHARES, lambda reply: reply[:9], [1, 2, 3, 4]),
        (SHARES, lambda reply: write(Shares({})), [1, 2, 3, 4]),
    ],
)
def test_a_malformed_reply_is_only_a_dropout(phase, damage, counted):
    this = Round(4, 3, damage={(1, phase): damage})
    assert this.upload().finish() == this.sum_of(counted)


def test_a_secret_that_no_one_could_read_aborts_the_round():
    with pytest.raises(RoundAborted, match="only 1 gave a share"):
        Round(4, 3, damage={(1, ENVELOPES): unreadable_envelopes}).upload().finish()
