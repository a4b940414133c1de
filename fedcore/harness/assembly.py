"""From an experiment and its data to a `Federation`."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from fedcore import FLTask, executors, get_platform, open_run
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.checkpointing.strategy import DefaultRetention, RetentionRule
from fedcore.data import FederatedData
from fedcore.data.schema.mapping import MappedColumns
from fedcore.engine import Federation
from fedcore.engine.arguments import mirror
from fedcore.errors import InvalidInput
from fedcore.harness.arguments import as_list, call, located
from fedcore.harness.dataset import load_data
from fedcore.harness.experiment import Experiment
from fedcore.harness.history import SERVED, Measure, has_started
from fedcore.harness.provenance import CheckedStorage, Provenance, data_as_begun, with_fast
from fedcore.harness.registry import PartSpec, build, is_reference, resolve
from fedcore.ports.executor import Executor
from fedcore.ports.platform import Platform
from fedcore.ports.stage import Stage
from fedcore.ports.store import EventStore
from fedcore.seeds import derive
from fedcore.settings.run import checked_settings
from fedcore.strategies import Strategy
from fedcore.training import LocalSGD
from fedcore.training.local_sgd import CONFIG_KEYS

# Squared error has no bound on its gradient, and diverges at a classifier's rate.
_REGRESSION = {"loss": mse_loss, "lr": 0.01, "max_grad_norm": 10.0}
_MULTILABEL = {"loss": binary_cross_entropy_with_logits}


def federation(
    experiment: Experiment,
    data: FederatedData | None = None,
    *,
    run_dir: str | Path | None = None,
    subscribers: Sequence[Callable[[Any], Any]] = (),
    executor: Executor | None = None,
    sites: Sequence[str] | None = None,
) -> Federation:
    """Build the `Federation` that an experiment describes.

    Args:
        experiment: The settings.
        data: The experiment's data, if it is already loaded.
        run_dir: The run folder. A run that it holds is resumed.
        subscribers: Further subscribers, beside the experiment's own.
        executor: An executor to use instead of the experiment's.
        sites: The names of real sites, which hold their own rows, to use as the clients.

    Raises:
        RunMismatch: The run in `run_dir` began with other settings or other rows.
    """
    experiment = with_fast(experiment, None if run_dir is None else Path(run_dir), if_new=False)
    data = load_data(experiment) if data is None else data
    data = data if run_dir is None else data_as_begun(experiment, data, Path(run_dir))
    if experiment.schema is not None and not isinstance(data.preprocessing.inputs, MappedColumns):
        raise InvalidInput(
            "With a schema the rows are at real sites, so it is for `fedcore serve`. To run "
            "on files here, use an experiment file without the key `schema`."
        )
    folder, clients = Path(experiment.folder), data.clients if sites is None else sites

    parts = partial(parts_of, experiment)

    def part(kind: str) -> Any:
        return next(iter(parts(kind)), None)

    if (experiment.cohort or 0) > len(clients):
        raise InvalidInput(
            f"cohort is {experiment.cohort}, but must be from 1 to the number of clients, "
            f"{len(clients)}."
        )
    provenance = Provenance.of(experiment, data)
    if run_dir is not None:
        provenance.check_continues(Path(run_dir))
    storage = mirror(experiment.storage, run_dir)
    task, schedules = task_of(experiment, data), parts("schedules")
    # A run that was served before `SERVED` existed goes on as it began.
    served = sites is not None and (run_dir is None or not _began_unmarked(Path(run_dir)))
    platform = part("platform") or get_platform()
    with located("checkpointing"):
        checkpointing = parts("checkpointing") or _retention(task, data, served=served)
    with located("snapshots"):
        snapshots = [build("checkpointing", each, folder) for each in as_list(experiment.snapshots)]
    return Federation(
        task=task,
        model=seeded_model(
            experiment.model, folder, data.input_shape, data.outputs, experiment.seed
        ),
        clients=clients,
        test_data=data.test if task.tests else None,
        strategy=_combined(parts("strategy")),
        sampler=part("sampler"),
        stopping=parts("stopping"),
        schedules=schedules,
        config=_config(experiment, task, schedules, served=served),
        compression=parts("compression"),
        privacy=parts("privacy"),
        checkpointing=checkpointing,
        snapshots=snapshots,
        executor=executor
        or _named_executor(experiment, folder)
        or _executor(experiment.workers, platform),
        platform=platform,
        subscribers=[*parts("subscribers"), *subscribers],
        assets=provenance.assets(data) | ({SERVED: b""} if served else {}),
        run_dir=run_dir,
        storage=storage and CheckedStorage(storage, provenance),
        rounds=experiment.rounds,
        merge=experiment.merge,
        device=experiment.device,
        **vars(checked_settings(experiment)),
    )


def _began_unmarked(run_dir: Path) -> bool:
    if not has_started(run_dir):
        return False
    with open_run(run_dir) as store:
        return SERVED not in store.assets()


def parts_of(experiment: Experiment, kind: str) -> list[Any]:
    """Build the parts that an experiment lists under one key, such as `"privacy"`."""
    folder = Path(experiment.folder)
    return [build(kind, each, folder) for each in as_list(getattr(experiment, kind))]


def _named_executor(experiment: Experiment, folder: Path) -> Executor | None:
    offered = {"workers": experiment.workers} if experiment.workers else {}
    named = (build("executor", each, folder, **offered) for each in as_list(experiment.executor))
    return next(named, None)


def seeded_model(
    part: PartSpec, folder: Path, input_shape: Sequence[int], outputs: int, seed: int = 0
) -> nn.Module:
    """Build an experiment's `model` with the starting weights of `seed`.

    The caller's random state is left as it was.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(seed, "model"))
        model = build("model", part, folder, input_shape=input_shape, outputs=outputs)
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"model: it must give a torch.nn.Module, not {type(model).__name__}.")
    return model


def task_of(experiment: Experiment, data: FederatedData) -> Any:
    """Build an experiment's task, with the loss that suits the data's label."""
    folder, table = Path(experiment.folder), experiment.task
    if isinstance(table, dict) and table.keys() & {"trainer", "tester"}:

        def functions(trainer: str, tester: str | None = None) -> FLTask:
            names = [trainer] if tester is None else [trainer, tester]
            if not all(map(is_reference, names)):
                raise InvalidInput('Write trainer and tester as "module:function".')
            found = [resolve(name, folder) for name in names]
            return FLTask.from_trainer_and_tester(*found)

        with located("task"):
            return call(functions, table)
    part = table if isinstance(table, str) else {"name": LocalSGD.__name__, **table}
    usual = _MULTILABEL if data.multilabel else {} if data.classification else _REGRESSION
    return build("task", part, folder, **usual)


def _config(
    experiment: Experiment, task: Any, schedules: list[Any], *, served: bool
) -> dict[str, Any]:
    if not isinstance(task, LocalSGD):
        return experiment.config
    written = experiment.task if isinstance(experiment.task, dict) else {}
    for key in experiment.config:
        if key in written:
            raise InvalidInput(f"{key} is set under both [task] and [config]. Keep one.")
    # A schedule adjusts a value of `config`, so it starts there as the task has it.
    keys = [getattr(schedule, "setting", "") for schedule in schedules]
    if served:  # A site has a task of its own, which only `config` reaches.
        keys += [key for key in CONFIG_KEYS if key in written]
    return {key: getattr(task, key) for key in keys if hasattr(task, key)} | experiment.config


def _combined(parts: list[Any]) -> Any:
    if len(parts) == 1 and not isinstance(parts[0], Stage):
        return parts[0]
    for part in parts:
        if not isinstance(part, Strategy | Stage):
            raise InvalidInput(f"strategy: {part!r} is neither a Strategy nor a Stage.")
    return reduce(operator.or_, parts, Strategy())


class _KeepBestAtSites(RetentionRule):
    """Whether sites test, and so which metric counts, shows only once the run is under way."""

    def keeps(self, kept: int, round: int, store: EventStore) -> bool:
        measure = Measure.leading(store, served=True)
        return kept == store.find_round(measure.name, measure.direction)


def _retention(task: Any, data: FederatedData, *, served: bool) -> DefaultRetention:
    tested = data.test is not None or any(own.test is not None for own in data.clients.values())
    best: list[RetentionRule] = [_KeepBestAtSites()] if served and task.tests else []
    if tested and task.tests:
        by_accuracy = isinstance(task, LocalSGD) and data.classification
        best.append(KeepBest("accuracy", "highest") if by_accuracy else KeepBest("loss"))
    return DefaultRetention("last and best" if best else "last", KeepLastN(1), *best)


def _executor(workers: int | None, platform: Platform) -> Executor | None:
    if workers is None:
        return None
    local = executors.Processes(workers=workers) if workers else executors.InProcess()
    if len(platform.get_distributed_addresses()[1] or ()) < 2:
        return local
    across_ranks: Executor = build("executor", "distributed", Path(), local=local)
    return across_ranks
