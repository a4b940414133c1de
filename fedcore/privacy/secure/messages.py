"""Secure aggregation's messages, format 1, in the order of a round.

```text
Invitation  ->  PublicKeys      the client makes its keys for this round
Peers       ->  Envelopes       it shares its secrets among its neighbours, encrypted
Delivery    ->  masked words    it gets its neighbours' envelopes, and trains
Survivors   ->  Shares          it helps to remove the masks from the sum
```

Clients are known as parties, numbered from 1 in each round. A message is a format byte and then a
MessagePack list of its tag and its fields. `fixedpoint` lays out the words.
"""

from typing import Annotated, Any

from msgspec import Meta, MsgspecError, Struct, msgpack

from fedcore.errors import InvalidUpdate
from fedcore.privacy.primitives import KEY_BYTES
from fedcore.privacy.secure.shamir import SHARE_BYTES

_FORMAT = b"\x01"

Party = Annotated[int, Meta(ge=1)]
Key = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Share = Annotated[bytes, Meta(min_length=SHARE_BYTES, max_length=SHARE_BYTES)]
Envelope = Annotated[bytes, Meta(max_length=4 * SHARE_BYTES)]


class ProtocolError(InvalidUpdate):
    """The other side broke the protocol, so this side goes no further."""


class Message(Struct, frozen=True, array_like=True):
    pass


class Invitation(Message, frozen=True, tag="Invitation"):
    party: Party
    parties: Party
    threshold: Annotated[int, Meta(ge=2)]


class PublicKeys(Message, frozen=True, tag="PublicKeys"):
    envelope: Key
    mask: Key


class Peers(Message, frozen=True, tag="Peers"):
    keys: dict[Party, PublicKeys]


class Envelopes(Message, frozen=True, tag="Envelopes"):
    by_recipient: dict[Party, Envelope]


class Delivery(Message, frozen=True, tag="Delivery"):
    by_sender: dict[Party, Envelope]


class Survivors(Message, frozen=True, tag="Survivors"):
    """Those of the client and its neighbours whose masked words are in the sum."""

    parties: frozenset[Party]


class Shares(Message, frozen=True, tag="Shares"):
    """For a survivor, a share of its own mask's key; for a dropout, of its private mask key."""

    by_owner: dict[Party, Share]


def write(message: Message) -> bytes:
    return _FORMAT + msgpack.encode(message)


def read(data: bytes, kind: Any) -> Any:
    if data[:1] != _FORMAT:
        raise ProtocolError(
            "This secure-aggregation message has an unknown format. "
            "Run the same release of fedcore on the server and at every site."
        )
    try:
        return msgpack.decode(data[1:], type=kind)
    except (MsgspecError, UnicodeError) as error:
        raise ProtocolError(f"This secure-aggregation message is malformed: {error}") from None
