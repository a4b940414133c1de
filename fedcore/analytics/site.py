"""A real site's side of a study: it builds the job that is offered, and holds it to its policy."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from fedcore.analytics.analysis import Analysis
from fedcore.analytics.cox import Cox
from fedcore.analytics.describe import Describe
from fedcore.analytics.evaluation.job import Evaluate
from fedcore.analytics.glm import GLM
from fedcore.analytics.kaplan_meier import KaplanMeier
from fedcore.analytics.reading import TableReader
from fedcore.analytics.site_table import DisclosureLimits
from fedcore.analytics.stage import FORMAT, QuestionCounter, QuestionStage, QuestionTask
from fedcore.analytics.trees.boosting import BoostedTrees
from fedcore.clients import ClientData
from fedcore.data.schema.mapping import ColumnMap
from fedcore.data.tables.options import TableOptions
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.executors.cores import usable_cores
from fedcore.formats import identifier_of
from fedcore.settings.checks import whole_number

BUILT_IN: tuple[type[Analysis[Any]], ...] = (
    Describe,
    GLM,
    Cox,
    KaplanMeier,
    BoostedTrees,
    Evaluate,
)

_KEY = "study"
_log = logging.getLogger(__name__)


class JobDescription(Struct, frozen=True, kw_only=True):
    """A job by its name and settings. No code travels."""

    format: int = FORMAT
    job: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, job: Analysis[Any]) -> "JobDescription":
        try:
            settings = msgspec.to_builtins(job.plain(), str_keys=True)
            msgspec.convert(settings, type(job))
        except (TypeError, NameError, msgspec.MsgspecError) as error:
            raise InvalidInput(
                f"A setting of {type(job).__name__} does not fit its annotation, or is not a plain "
                f"value: {error}."
            ) from None
        return cls(job=identifier_of(type(job)), settings=settings)

    def for_sites(self) -> dict[str, Any]:
        return {_KEY: msgspec.to_builtins(self)}

    def build(self, kinds: Sequence[type[Analysis[Any]]]) -> Analysis[Any]:
        for kind in kinds:
            if identifier_of(kind) == self.job:
                job: Analysis[Any] = msgspec.convert(self.settings, kind)
                return job
        raise PolicyRefused("jobs", f"the site does not have or allow the job {self.job!r:.100}.")


class StudyPolicy(Protocol):
    """What a study reads of a `SitePolicy`."""

    @property
    def min_rows(self) -> int: ...
    @property
    def min_cell(self) -> int: ...
    @property
    def withhold(self) -> Collection[str]: ...
    @property
    def require(self) -> Collection[Any]: ...
    @property
    def noises(self) -> bool: ...


class OfferedStudy(Protocol):
    @property
    def description(self) -> Mapping[str, Any]: ...
    @property
    def policy(self) -> StudyPolicy: ...


class StudySite:
    """A real site's table, from which it answers studies.

    Pass it as the `setup` of [`join`][fedcore_adapters.http.join]. The table is read anew for each
    study, and after a restart. A study notices if the number of rows has changed meanwhile, but not
    if values have. Sites are not sent the result.

    Args:
        source: A table's path, or a DataFrame.
        table: How to read the file.
        column_map: How the site's columns become the study's.
        jobs: The classes of the jobs that the site runs; by default the built-in ones. No code
            travels, so a job of your own must be listed here.
        model: The site's own copy of a torch model, for `Evaluate`.
        threads: The threads for boosted trees; by default all cores.
    """

    def __init__(
        self,
        source: Any,
        *,
        table: TableOptions | None = None,
        column_map: ColumnMap | None = None,
        jobs: Sequence[type[Analysis[Any]]] = BUILT_IN,
        model: Any = None,
        threads: int | None = None,
    ) -> None:
        if isinstance(source, list | tuple):
            if len(source) != 1:
                raise InvalidInput("A study reads one table at each site. Join the files into one.")
            (source,) = source
        self._source = source, table, column_map
        self._jobs = jobs
        self._model = model
        self._threads = whole_number("threads", threads or usable_cores(), at_least=1)

    def __call__(self, offer: OfferedStudy) -> dict[str, Any]:
        policy = offer.policy
        required = {each.name for each in policy.require}
        if policy.noises or "CentralDP" in required:
            raise PolicyRefused("privacy", "a study's sums are exact, and the site asks for noise.")
        job = self._offered(offer.description)
        limits = DisclosureLimits(
            min_rows=policy.min_rows,
            min_cell=policy.min_cell,
            masked="SecureAggregation" in required,
        )
        reader = TableReader(*self._source, withhold=policy.withhold, model=self._model)
        table = reader.table_for(job, limits)
        for note in reader.notes:
            _log.info("%s", note)
        return {
            "task": QuestionTask(job, self._threads),
            "model": QuestionCounter(),
            "data": ClientData(train=table),
            "columns": reader.columns,
            "stages": [QuestionStage],
            "device": "cpu",
        }

    def _offered(self, description: Mapping[str, Any]) -> Analysis[Any]:
        if not isinstance(offered := description.get(_KEY), dict):
            raise PolicyRefused("jobs", "the site takes part only in studies.")
        if offered.get("format") != FORMAT:
            raise PolicyRefused("jobs", "the study is of a newer release of fedcore than the site.")
        try:
            return msgspec.convert(offered, JobDescription).build(self._jobs)
        except msgspec.ValidationError as error:
            raise PolicyRefused("jobs", f"the site cannot read the study: {error!s:.200}") from None
