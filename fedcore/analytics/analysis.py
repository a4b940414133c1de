"""The port of a study's job: queries that each site answers, and a coroutine that asks them."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, TypeVar

from msgspec import Struct

from fedcore.data.typed import TypedTable

if TYPE_CHECKING:
    from fedcore.analytics.consortium import Consortium

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_MARK = "is_query"


def query(function: F) -> F:
    """Marks a method that runs at each site, on its `SiteTable` and keyword arguments.

    A site runs no other. It is also called on a table without rows, for the shapes of its answer.
    """
    vars(function)[_MARK] = True
    return function


def is_query(function: object) -> bool:
    return getattr(function, _MARK, False) is True


class ColumnReader(Protocol):
    """One site's file or DataFrame."""

    source: Any
    model: Any
    """What a real site was given to evaluate, if anything."""

    def __call__(
        self, names: Sequence[str] | None, categorical: Collection[str] = ()
    ) -> TypedTable: ...


class Analysis(Struct, Generic[R], frozen=True, forbid_unknown_fields=True):
    """Subclass it with settings as fields. A site rebuilds the job from them, so they are plain."""

    sends: ClassVar[str] = "the answers to its queries"
    """What leaves a site, in words for its steward."""

    def reads(self) -> Sequence[str] | None:
        """The columns that the queries need; None is all."""
        return None

    def coded(self) -> Collection[str]:
        """Those to read as categories even if they look like numbers, as 250.1 and 250.10 do."""
        return ()

    def plain(self) -> Self:
        """The job as sites are told of it, for one with a field that cannot travel."""
        return self

    def load(self, read: ColumnReader) -> TypedTable:
        """Called once for each site, where its data is."""
        return read(self.reads(), self.coded())

    async def run(self, sites: "Consortium") -> R:
        """The coordinator's half. It may await only `sites`, and must follow from their answers
        alone, since a resumed study runs it again on those that were logged."""
        raise NotImplementedError
