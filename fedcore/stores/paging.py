"""Reading a long log without holding it in memory."""

from collections.abc import Iterator

from fedcore.ports.store import E, EventStore

_PAGE = 10_000


def paged(store: EventStore, *kinds: type[E], after: int = 0) -> Iterator[E]:
    """Yield the events of these kinds, which are read a page at a time."""
    while page := store.events(*kinds, after=after, limit=_PAGE):
        yield from page
        after = page[-1].seq
