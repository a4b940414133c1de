"""Events as stored: a kind, which is the class's identifier, and a MessagePack body."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from msgspec import MsgspecError, ValidationError, convert, msgpack, structs

from fedcore import events
from fedcore.errors import InvalidInput, RunDamaged
from fedcore.events import Event, MetricRecorded, UnknownEvent
from fedcore.formats import identifier_of

BUILT_IN: dict[str, type[Event]] = {
    identifier_of(kind): kind for kind in (getattr(events, name) for name in events.__all__)
}

MAX_BYTES = 1 << 20

encode = msgpack.Encoder().encode


def family(kind: type[Event]) -> Iterator[type[Event]]:
    """The class and its subclasses, oldest first."""
    if not (isinstance(kind, type) and issubclass(kind, Event)):
        raise InvalidInput(
            f"{kind!r} is no kind of event. Pass a class, like events.RoundCompleted."
        )
    yield kind
    for child in kind.__subclasses__():
        yield from family(child)


def by_name(kinds: Iterable[type[Event]]) -> dict[str, type[Event]]:
    """The classes to decode with. Of two with one name, one that was asked for wins."""
    kinds = list(kinds)
    related = {identifier_of(each): each for kind in kinds for each in family(kind)}
    built_in = {name: kind for name, kind in BUILT_IN.items() if name in related}
    return related | built_in | {identifier_of(kind): kind for kind in kinds}


def decode(seq: int, name: str, body: bytes, kind: type[Event] | None) -> Event:
    try:
        if kind is not None:
            try:
                event: Event = _decoder(kind).decode(body)
                return event
            except (ValidationError, TypeError, NameError):
                if name in BUILT_IN:
                    raise
        fields = msgpack.decode(body)
        head = {key: fields.pop(key) for key in ("seq", "time", "round")}
        return UnknownEvent(name, fields, **head)
    except (MsgspecError, KeyError, AttributeError, TypeError, UnicodeError) as error:
        raise RunDamaged(f"Event {seq} of the log is damaged: {error!r}") from None


@cache
def _decoder(kind: type[Event]) -> "msgpack.Decoder[Any]":
    return msgpack.Decoder(kind)


def check_publishable(event: Event) -> None:
    """A host's event is tried now, since one that fails later would hold up the whole log."""
    name = identifier_of(type(event))
    if type(event) is MetricRecorded:
        try:
            convert(structs.asdict(event), MetricRecorded)
        except ValidationError as error:
            raise InvalidInput(f"This MetricRecorded cannot be published: {error}.") from None
    elif not isinstance(event, Event) or name in BUILT_IN:
        raise InvalidInput(
            f"A {name} cannot be published. Publish a MetricRecorded, or your own subclass of "
            "fedcore.events.Event, under a name that no built-in event has."
        )
    try:
        size = len(encode(event))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidInput(
            f"{name} cannot be logged: {error}. Give it plain values only."
        ) from None
    if size > MAX_BYTES:
        raise InvalidInput(
            f"{name} takes {size} bytes, above the limit of {MAX_BYTES}. Log a path."
        )
