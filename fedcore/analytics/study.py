"""`Study`: one job over the sites' tables, run by the engine as a federation of sums."""

import os
import warnings
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast, runtime_checkable

import msgspec
import xxhash
from msgspec import structs

from fedcore.analytics.analysis import Analysis
from fedcore.analytics.arrays import MAX_SITES
from fedcore.analytics.reading import TableReader
from fedcore.analytics.results import StudyResult
from fedcore.analytics.site import JobDescription
from fedcore.analytics.site_table import SiteTable
from fedcore.analytics.stage import JobExecution, QuestionCounter, QuestionStage, QuestionTask
from fedcore.clients import ClientData, ClientId
from fedcore.data.schema.mapping import ColumnMap
from fedcore.data.tables.options import TableOptions
from fedcore.engine import Federation, Run, RunResult
from fedcore.engine.arguments import several
from fedcore.engine.bus import Stream
from fedcore.engine.warning_channel import origin
from fedcore.errors import FedcoreWarning, InvalidInput, RunFailed, UnsoundMix
from fedcore.events import WarningRaised
from fedcore.executors import InProcess
from fedcore.executors.cores import usable_cores
from fedcore.ports.executor import Executor
from fedcore.ports.jobs import Notice
from fedcore.ports.plan import Mechanism
from fedcore.ports.store import E
from fedcore.privacy import SecureAggregation
from fedcore.settings.checks import make_plain, whole_number
from fedcore.stores import replace_file

R = TypeVar("R")

_PASSING = ("client-failed", "update-rejected", "round-skipped")
"""A question that a site missed was asked again, so these say nothing of a finished study."""


@runtime_checkable
class DescribesRuns(Protocol):
    """An executor that tells real sites what a run is before they join it."""

    description: Mapping[str, Any]


class Study(Generic[R]):
    """One job, such as a regression, on tables that stay at their sites.

    Each round of the study's log is one question to all sites. No site is ever left out: if one
    fails or is away, the question is put three times, and then the study fails with an error that
    names the site. Building a study reads the tables, and starts nothing.

    ```python
    import pandas as pd

    from fedcore.analytics import Describe, Study

    clients = {
        "north": pd.DataFrame({"age": range(40, 60)}),
        "south": pd.DataFrame({"age": range(60, 80)}),
    }
    assert Study(Describe(), clients).run().columns["age"].mean == 59.5
    ```

    Args:
        job: What to compute, such as `Describe()` or `GLM(...)`.
        clients: Each site's table by the site's name, as a path or a DataFrame; or for real sites,
            a list of their names. Columns and categories are matched without regard to case and
            spacing.
        executor: Where the sites answer. The default is this process.
        privacy: `SecureAggregation()`, which changes no bit of a sum. Differential privacy is
            refused, since its noise would not cover a study's sums.
        run_dir: The folder from which the study resumes after any stop. It refuses another job,
            other sites or other rows. It keeps the summed answers, and the finished table as
            `table.json`.
        subscribers: As for a `Federation`.
        min_cell: The smallest count that the result shows, and 0 shows all. It does not limit what
            the coordinator learns, which is up to each site's policy.
        site_column: If `clients` is a single table, the column that names each row's site.
        table: How to read the files.
        column_map: How the files' columns become the study's.
        client_timeout: The most seconds for one site's answer.
        threads: The threads for a site's trees. The default is all cores, or one for each worker.
    """

    def __init__(
        self,
        job: Analysis[R],
        clients: Any,
        *,
        executor: Executor | None = None,
        privacy: Mechanism | Sequence[Mechanism] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        subscribers: Sequence[Callable[[Any], Any]] | None = None,
        min_cell: int = 5,
        site_column: str | None = None,
        table: TableOptions | None = None,
        column_map: ColumnMap | None = None,
        client_timeout: float | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(job, Analysis):
            raise InvalidInput(f"A study takes a job, such as Describe(), and not {job!r:.100}.")
        make_plain(job)
        self.job = job
        self.min_cell = whole_number("min_cell", min_cell, at_least=0)
        self._description = JobDescription.of(job)
        self._privacy = several("privacy", privacy, "adapt", "privacy.SecureAggregation()")
        for each in self._privacy:
            if not isinstance(each, SecureAggregation):
                raise UnsoundMix(
                    f"A study cannot be combined with {type(each).__name__}: its noise is made for "
                    "a model's update, and would not cover a study's sums. Use SecureAggregation."
                )
        self._notices: list[Notice] = []
        self._clients: dict[ClientId, ClientData] | list[ClientId]
        if site_column is not None:
            reader = TableReader(clients, table, column_map)
            parts = reader.tables_by(site_column, job)
            self._clients = {name: ClientData(train=part) for name, part in parts.items()}
            self._notices += [Notice("table-read", note, note) for note in reader.notes]
        elif isinstance(clients, Mapping):
            sources = {name: TableReader(each, table, column_map) for name, each in clients.items()}
            self._clients = {name: self._loaded(name, each) for name, each in sources.items()}
        elif executor is None or isinstance(clients, str) or not isinstance(clients, Iterable):
            raise InvalidInput(
                'clients must map each site to its table, as in {"north": "north.csv"}. One table '
                "needs site_column=, and names alone are for executor=Coordinator(...)."
            )
        elif (table, column_map, threads) != (None, None, None):
            raise InvalidInput("table=, column_map= and threads= are each real site's to set.")
        else:
            self._clients = list(clients)
        if not 0 < len(self._clients) <= MAX_SITES:
            raise InvalidInput(f"A study needs from 1 to {MAX_SITES:,} sites.")
        self._executor = executor or InProcess()
        usual = usable_cores() if isinstance(self._executor, InProcess) else 1
        self._threads = usual if threads is None else whole_number("threads", threads, at_least=1)
        self._run_dir = run_dir
        self._subscribers = subscribers
        self._client_timeout = client_timeout
        self._origin = origin()
        held = self._clients if isinstance(self._clients, dict) else {}
        self._tables = (
            _digest(held[name].train for name in sorted(held)) if held and run_dir else ""
        )
        self._federation()

    def run(self) -> R:
        """Run to the end, from the last answer in any `run_dir`, and return the result."""
        federation, execution = self._federation()
        with self._described():
            return self._result(execution, federation.run())

    @asynccontextmanager
    async def start(self, *, paused: bool = False) -> AsyncIterator["StudyRun[R]"]:
        """Run in the background of an `async with` block, whose end stops the study."""
        federation, execution = self._federation()
        with self._described():
            async with federation.start(paused=paused) as run:
                yield StudyRun(run, lambda ended: self._result(execution, ended))

    def __repr__(self) -> str:
        return f"Study({self._description.job}, sites={len(self._clients)})"

    def _loaded(self, name: ClientId, source: TableReader) -> ClientData:
        try:
            table = source.table_for(self.job)
        except InvalidInput as error:
            raise InvalidInput(f"Site {name!r}: {error}") from None
        self._notices += [
            Notice("table-read", f"Site {name!r}: {note}", note) for note in source.notes
        ]
        return ClientData(train=table)

    def _federation(self) -> tuple[Federation, JobExecution]:
        stage = QuestionStage(
            job=self._description.job,
            job_settings=_in_short({**self._description.settings, "min_cell": self.min_cell}),
            sites=xxhash.xxh3_64_hexdigest(repr(sorted(map(str, self._clients))).encode()),
            tables=self._tables,
        )
        stage.execution.assign(self.job, min_cell=self.min_cell, masked=bool(self._privacy))
        federation = Federation(
            task=QuestionTask(self.job.plain(), self._threads),
            model=QuestionCounter(),
            clients=self._clients,
            rounds=None,
            # Short of the quorum nothing is unmasked, so no sum over some of the sites is seen.
            quorum=len(self._clients),
            strategy=stage,
            stopping=stage.execution,
            privacy=self._privacy,
            executor=self._executor,
            device="cpu",
            run_dir=self._run_dir,
            subscribers=self._subscribers,
            client_timeout=self._client_timeout,
        )
        return federation, stage.execution

    @contextmanager
    def _described(self) -> Iterator[None]:
        if not isinstance(executor := self._executor, DescribesRuns):
            yield
            return
        before, executor.description = executor.description, self._description.for_sites()
        try:
            yield
        finally:
            executor.description = before

    def _result(self, execution: JobExecution, ended: RunResult) -> R:
        if not execution.finished:
            raise RunFailed(
                f"The study has no result, since it ended early ({ended.reason}). With a run_dir, "
                "start it again to go on from there."
            )
        told = {(w.code, w.subject): w for w in ended.warnings if w.code not in _PASSING}
        for notice in (*self._notices, *execution.sites.notices.values()):
            event = WarningRaised(notice.code, notice.message, notice.subject, round=ended.rounds)
            told[notice.code, notice.subject] = event
            warning = FedcoreWarning(notice.message, notice.code)
            warnings.warn_explicit(warning, FedcoreWarning, *self._origin, module="fedcore")
        result = execution.result
        if isinstance(result, StudyResult):
            result = structs.replace(
                result, sites=execution.sites.names, warnings=(*told.values(),)
            )
            if self._run_dir is not None:
                _keep_table(result, Path(self._run_dir).expanduser())
        return cast(R, result)


class StudyRun(Generic[R]):
    """A study that is running, as `async with study.start()` gives it.

    It also has the `store`, `pause`, `resume`, `stop` and `publish` of a [`Run`][fedcore.Run].
    """

    def __init__(self, run: Run, finish: Callable[[RunResult], R]) -> None:
        self.store = run.store
        self.pause, self.resume, self.stop = run.pause, run.resume, run.stop
        self.publish = run.publish
        self._run = run
        self._finish = finish

    def events(self, *kinds: type[E], after: int | None = None, live: bool = False) -> Stream[E]:
        """A stream of the study's events, as from [`Run.events`][fedcore.Run.events]."""
        return self._run.events(*kinds, after=after, live=live)

    async def result(self) -> R:
        """Wait for the study to end. If it failed or was stopped, this raises."""
        return self._finish(await self._run.result())


def _keep_table(result: StudyResult, run_dir: Path) -> None:
    """For the dashboard, which has neither the job's code nor its result."""
    table = {"title": result.title(), "cells": result.cells(), "notes": result.notes()}
    replace_file(run_dir / "table.json", msgspec.json.encode({"format": 1, **table}))


def _in_short(settings: Mapping[str, Any]) -> dict[str, str]:
    """For the run's log and the sites' audit logs, where a whole model would be too long."""
    texts = {name: msgspec.json.encode(value) for name, value in settings.items()}
    return {
        n: t.decode() if len(t) < 300 else xxhash.xxh3_64_hexdigest(t) for n, t in texts.items()
    }


def _digest(tables: Iterable[SiteTable]) -> str:
    digest = xxhash.xxh3_64()
    for table in tables:
        for name in table.names:
            if table.is_text(name):
                column = table.categories(name)
                digest.update(repr((name, column.keys)).encode() + column.codes.tobytes())
            else:
                digest.update(repr(name).encode() + table.numbers(name).tobytes())
    return digest.hexdigest()
