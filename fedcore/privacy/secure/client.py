"""A client's side of the protocol: a state machine with no I/O.

    (new) -Invitation-> invited -Peers-> shared -Delivery-> masked -Survivors-> (forgotten)

Each step is taken once. After the last the secrets are gone, so a server that asks again, with
another story of who survived, never gets both kinds of share for one peer.
"""

from typing import Any, Literal

from msgspec import Struct, msgpack, structs

from fedcore.privacy.primitives import Words, agree, decrypt, encrypt, new_key, public_key
from fedcore.privacy.secure import shamir
from fedcore.privacy.secure.masks import Mask, add_masks, pairwise
from fedcore.privacy.secure.messages import (
    Delivery,
    Envelopes,
    Invitation,
    Peers,
    ProtocolError,
    PublicKeys,
    Shares,
    Survivors,
    read,
    write,
)

Phase = Literal["invited", "shared", "masked"]


class _Secrets(Struct, frozen=True, kw_only=True):
    phase: Phase = "invited"
    terms: Invitation
    envelope_key: bytes
    mask_key: bytes
    own_mask: bytes
    """It hides the update even if the server counts this client as a dropout."""
    peer_keys: dict[int, bytes] = {}
    """Each neighbour's public mask key."""
    channels: dict[int, bytes] = {}
    held: dict[int, bytes] = {}
    """For this client and its neighbours, a share of `own_mask` and then one of `mask_key`."""


class Participant:
    """One client in one round. All that it knows is in `memory`, as bytes."""

    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory = memory

    def answer(self, data: bytes) -> bytes:
        message = read(data, Invitation | Peers | Survivors)
        if isinstance(message, Invitation):
            return write(self._make_keys(message))
        return write(self._share(message) if isinstance(message, Peers) else self._reveal(message))

    @property
    def parties(self) -> int:
        """The most clients whose words can be in this round's sum."""
        return self._recall("shared").terms.parties

    def mask(self, words: Words, delivery: bytes) -> None:
        """Hide `words`, in place."""
        me = self._recall("shared")
        party, envelopes = me.terms.party, read(delivery, Delivery).by_sender
        if not envelopes.keys() <= me.channels.keys():
            raise ProtocolError("The server delivered an envelope from a stranger.")
        _require_company(me, len(envelopes) + 1)
        # A damaged envelope costs its sender one share, and others can make up for that.
        opened = {
            peer: decrypt(me.channels[peer], envelope, _address(peer, party))
            for peer, envelope in envelopes.items()
        }
        held = {peer: both for peer, both in opened.items() if both is not None}
        pairs = [pairwise(party, me.mask_key, peer, me.peer_keys[peer]) for peer in envelopes]
        self._remember(structs.replace(me, phase="masked", held=me.held | held))
        add_masks(words, [Mask(me.own_mask), *pairs])

    def _make_keys(self, terms: Invitation) -> PublicKeys:
        me = _Secrets(terms=terms, envelope_key=new_key(), mask_key=new_key(), own_mask=new_key())
        self._remember(me)
        return PublicKeys(public_key(me.envelope_key), public_key(me.mask_key))

    def _share(self, peers: Peers) -> Envelopes:
        me = self._recall("invited")
        party, threshold = me.terms.party, me.terms.threshold
        holders = {party, *peers.keys}
        if party in peers.keys:
            raise ProtocolError("The server named this client as its own neighbour.")
        _require_company(me, len(holders))
        own, pair = (shamir.split(key, holders, threshold) for key in (me.own_mask, me.mask_key))
        channels = {
            peer: agree(me.envelope_key, keys.envelope, b"envelope")
            for peer, keys in peers.keys.items()
        }
        peer_keys = {peer: keys.mask for peer, keys in peers.keys.items()}
        held = {party: own[party] + pair[party]}
        self._remember(
            structs.replace(me, phase="shared", peer_keys=peer_keys, channels=channels, held=held)
        )
        return Envelopes(
            {p: encrypt(key, own[p] + pair[p], _address(party, p)) for p, key in channels.items()}
        )

    def _reveal(self, survivors: Survivors) -> Shares:
        me = self._recall("masked")
        if me.terms.party not in survivors.parties:
            raise ProtocolError("The server asked this client for shares, yet calls it a dropout.")
        _require_company(me, 1 + len(survivors.parties & me.channels.keys()))
        self._memory.clear()
        size = shamir.SHARE_BYTES
        return Shares(
            {
                owner: both[:size] if owner in survivors.parties else both[size:]
                for owner, both in me.held.items()
                if len(both) == 2 * size
            }
        )

    def _remember(self, me: _Secrets) -> None:
        self._memory["secrets"] = msgpack.encode(me)

    def _recall(self, phase: Phase) -> _Secrets:
        kept = self._memory.get("secrets")
        if kept is None or (me := msgpack.decode(kept, type=_Secrets)).phase != phase:
            raise ProtocolError(
                "The server asked for a step of secure aggregation out of turn, or this client "
                "was restarted during the round. It can take part again in the next."
            )
        return me


def _require_company(me: _Secrets, count: int) -> None:
    if count < me.terms.threshold:
        raise ProtocolError(
            f"Only {count} of this client's group remain, and the threshold is "
            f"{me.terms.threshold}, so it goes no further in this round."
        )


def _address(sender: int, recipient: int) -> bytes:
    return f"{sender} to {recipient}".encode()
