"""Running strategies x settings x seeds, each in a run folder of its own."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from fedcore import Federation, events, get_platform, open_run
from fedcore.data import FederatedData
from fedcore.errors import InvalidInput, RunFailed
from fedcore.executors import Processes
from fedcore.harness.arguments import as_list, located
from fedcore.harness.assembly import federation
from fedcore.harness.dataset import load_data
from fedcore.harness.experiment import Experiment, flattened
from fedcore.harness.history import ending, has_started, history
from fedcore.harness.provenance import Provenance
from fedcore.harness.registry import describe
from fedcore.harness.report import Report, Trial

MAX_RUNS = 10_000

SubscriberFactory = Callable[[str], Sequence[Callable[[Any], Any]]]
"""Called with the title of each run that has to train; gives its subscribers."""
DataFactory = Callable[[Experiment], FederatedData]
FederationFactory = Callable[..., Federation]
"""Takes the arguments of `federation`."""


class SweepRun(Struct, frozen=True):
    """One run of a sweep."""

    strategy: str
    setting: str
    experiment: Experiment

    def __str__(self) -> str:
        return ", ".join(
            filter(None, [self.strategy, self.setting, f"seed {self.experiment.seed}"])
        )


def bench(
    experiment: Experiment | str | Path,
    out: str | Path,
    *,
    plots: bool = True,
    watcher: SubscriberFactory = lambda title: (),
) -> Report:
    """Run an experiment's sweep, and write its report as `fedcore bench` does.

    All settings are checked before the first run. Runs that are already done in `out` are kept, and
    an interrupted one goes on. A run that fails is reported as failed, and the others still run.

    Args:
        experiment: An experiment, or the path of its file.
        out: The folder for the report, the plots and the run folders.
        plots: Whether to draw plots, which needs the `plots` extra.
        watcher: Called with the title of each run that has to train. It returns subscribers for
            that run.
    """
    if not isinstance(experiment, Experiment):
        experiment = Experiment.read(experiment)
    return run_sweep(experiment, Path(out), data_cache(), federation, watcher, plots=plots)


def run_sweep(
    experiment: Experiment,
    out: Path,
    data_of: DataFactory,
    build: FederationFactory,
    watcher: SubscriberFactory,
    *,
    plots: bool,
) -> Report:
    if plots:  # Now, so that a missing extra does not show only after hours of training.
        from fedcore.harness.plots import draw_curves, draw_partition
    out, planned = out.expanduser(), cells(experiment)
    partitions: dict[str, FederatedData] = {}
    for cell in planned:
        if cell.experiment.seed == planned[0].experiment.seed:
            with located(str(cell) if len(planned) > 1 else ""):
                data = data_of(cell.experiment)
                # A mistake in the last run shows at once.
                build(structs.replace(cell.experiment, storage=None), data)
            if data.clients and all(
                data.label_counts != seen.label_counts for seen in partitions.values()
            ):
                partitions[cell.setting] = structs.replace(
                    data, clients={}, test=None, client_tests={}
                )
    try:
        (out / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"The report cannot be written in {out}: {error.strerror}.") from None

    trials: list[Trial] = []
    report = Report.of(experiment, trials)
    try:
        with ExitStack() as stack:
            pools = cache(lambda workers: stack.enter_context(Processes(workers)))

            def warm(*given: Any, **settings: Any) -> Federation:
                return _warm(build(*given, **settings), pools)

            for number, cell in enumerate(planned, 1):
                watch = partial(watcher, f"[{number}/{len(planned)}] {cell}")
                with located(str(cell)):
                    trials.append(_trial(cell, data_of(cell.experiment), out, warm, watch))
    finally:
        if trials:  # An interrupted sweep reports what it has.
            report = Report.of(experiment, trials)
            report.write(out)
    if plots:
        draw_curves(report, out)
    if plots and partitions:
        draw_partition(partitions, out / "partition.png")
    return report


def cells(experiment: Experiment) -> list[SweepRun]:
    """List the runs of an experiment's sweep.

    They go seed by seed, so that an interrupted sweep has already compared everything once.
    """
    sweep, found = experiment.sweep, []
    grid = {key: as_list(values) for key, values in flattened(sweep.grid).items()}
    count = 1
    for axis in (sweep.seeds, sweep.cases, sweep.strategies, *grid.values()):
        count *= len(axis) or 1
    if count > MAX_RUNS:
        raise InvalidInput(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}.")
    if empty := [key for key, values in grid.items() if not values]:
        raise InvalidInput(f"sweep.grid: {empty[0]} has no values. List at least one.")
    for seed, (case, point), strategy in product(
        sweep.seeds or [experiment.seed],
        _settings(sweep.cases, grid),
        sweep.strategies or [experiment.strategy],
    ):
        setting = ", ".join(filter(None, [case, *(f"{k}={describe(v)}" for k, v in point.items())]))
        chosen = {"seed": seed, "strategy": strategy}
        with located(f"sweep: {setting}" if setting else "sweep"):
            changed = experiment.changed(chosen).changed(sweep.cases.get(case, {}))
            named = describe(changed.strategy)
            found.append(SweepRun(named, setting, changed.changed(point)))
    names = [str(cell) for cell in found]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidInput(f"sweep: the run {twice!r} is listed twice. List each value once.")
    return found


def _settings(
    cases: dict[str, Any], grid: dict[str, list[Any]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    for case, values in product(cases or [""], product(*grid.values())):
        yield case, dict(zip(grid, values, strict=True))


def data_cache() -> DataFactory:
    """A loader that keeps the last data set, since neighbouring runs mostly share theirs."""

    @lru_cache(maxsize=1)
    def loaded(key: str) -> FederatedData:
        return load_data(Experiment(**json.loads(key)))

    def data_of(experiment: Experiment) -> FederatedData:
        keys = ("name", "folder", "data", "seed")
        return loaded(json.dumps({k: v for k, v in experiment.table().items() if k in keys}))

    return data_of


def _trial(
    cell: SweepRun,
    data: FederatedData,
    out: Path,
    build: FederationFactory,
    watch: Callable[[], Sequence[Any]],
) -> Trial:
    experiment = cell.experiment
    run_dir = out / "runs" / _folder_name(cell, data)
    if experiment.storage is not None:
        experiment = experiment.changed(
            {"storage": f"{experiment.storage.rstrip('/')}/{run_dir.name}"}
        )
    failure = None
    if not _is_done(run_dir, experiment.rounds):
        try:
            build(experiment, data, run_dir=run_dir, subscribers=watch()).run()
        except RunFailed as error:
            failure = str(error)
    with open_run(run_dir) as store:
        points, finished = history(store), ending(store)
    return Trial(
        strategy=cell.strategy,
        setting=cell.setting,
        seed=experiment.seed,
        run_dir=run_dir.relative_to(out).as_posix(),
        reason=finished.reason if finished and not failure else "failed",
        error=failure,
        history=points[: experiment.rounds],
    )


def _warm(built: Federation, pools: Callable[[int | None], Processes]) -> Federation:
    """Give a federation the sweep's pool, if it would start worker processes of its own."""
    if type(built.executor) is Processes:
        return dataclasses.replace(built, executor=pools(built.executor.workers))
    alone = len((built.platform or get_platform()).get_distributed_addresses()[1] or ()) < 2
    if built.executor is None and built.device in (None, "cpu") and alone and Processes.SUPPORTED:
        return dataclasses.replace(built, executor=pools(None))
    return built


def _folder_name(cell: SweepRun, data: FederatedData) -> str:
    """Edited settings or data give a new name, so an old run is never taken for the new one."""
    provenance, experiment = Provenance.of(cell.experiment, data), cell.experiment
    identity = [provenance.binding(), provenance.data, experiment.stopping, experiment.test_every]
    digest = hashlib.sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()
    words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", f"{cell.strategy} {cell.setting}".lower())
    return f"{'-'.join(words)[:80] or 'run'}-seed{experiment.seed}-{digest[:8]}"


def _is_done(run_dir: Path, rounds: int) -> bool:
    if not has_started(run_dir):
        return False
    with open_run(run_dir) as store:
        finished, last = ending(store), store.last(events.RoundCompleted)
    if last is not None and last.round >= rounds and finished is not None:
        return True
    return finished is not None and finished.reason not in ("completed", "stopped", "failed")
