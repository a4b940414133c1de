"""A study's job: queries that each site answers, and a coroutine that asks them."""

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
    """Mark a job's method as one that runs at each site. A site runs no other.

    The method gets the site's `SiteTable` and keyword arguments. One whose answers are summed is
    also called on a table without rows, which gives the shapes of its answer.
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
    """The base class of a study's jobs.

    A job is a frozen struct whose fields are its settings. They must be plain values, because a
    real site rebuilds the job from them. Its `@query` methods run at each site, and its `run`
    coroutine asks them. A site's audit log names each query that it answered, as the metric
    `words/NAME`.
    """

    sends: ClassVar[str] = "the answers to its queries"
    """What leaves a site, in words for its steward."""

    def reads(self) -> Sequence[str] | None:
        """The columns that the queries need, or `None` for all."""
        return None

    def coded(self) -> Collection[str]:
        """The columns to read as categories though they look like numbers, such as 250.10."""
        return ()

    def plain(self) -> Self:
        """The job as sites are told of it. Override it if a field cannot travel."""
        return self

    def load(self, read: ColumnReader) -> TypedTable:
        """Read the table that the queries get. It is called once at each site."""
        return read(self.reads(), self.coded())

    async def run(self, sites: "Consortium") -> R:
        """Ask the sites, and return the result. This runs at the coordinator.

        It may await only the methods of `sites`, and must depend on their answers alone, because a
        resumed study runs it again on the logged answers. Return a `StudyResult` to get tables and
        files.
        """
        raise NotImplementedError
