"""`Federation`: everything about a run, checked before any of it starts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import nn

from fedcore.checkpointing import ComposedCheckpointingStrategy, KeepLastN
from fedcore.checkpointing.strategy import DefaultRetention
from fedcore.clients import ClientData, ClientId, Roster
from fedcore.engine import arguments, blocking, stage_checks
from fedcore.engine.arguments import one, several
from fedcore.engine.health import followed_metrics
from fedcore.engine.run import Run, RunResult, started
from fedcore.engine.run_config import RunConfig
from fedcore.engine.warning_channel import origin
from fedcore.errors import InvalidInput
from fedcore.metrics import Merge, merge_rule
from fedcore.platform import checked_platform, get_platform
from fedcore.ports.executor import Executor, ProtocolConfig, WorkerConfig
from fedcore.ports.plan import Mechanism, Plan, StrategyLike
from fedcore.ports.platform import Mirror, Platform
from fedcore.ports.policy import Checkpointing, Sampler, Schedule, Stopping
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task, together_of
from fedcore.settings import checks
from fedcore.settings.run import RunSettings, checked_settings, fill
from fedcore.strategies import FedAvg, Strategy
from fedcore.weights import modules
from fedcore.work import advice


@dataclass(eq=False, repr=False)
class Federation(RunSettings):
    """A task, a model and clients, and how to federate them. docs/federation.md has each setting.

    Building one starts nothing and changes nothing, the model included. It can be run any number
    of times: from the beginning without a `run_dir`, and from where it was with one.
    """

    task: Task
    model: nn.Module
    clients: Mapping[Any, ClientData] | Iterable[ClientId]
    rounds: int
    _: KW_ONLY
    strategy: StrategyLike | Stage | None = None
    sampler: Sampler | None = None
    config: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None
    schedules: Schedule | Sequence[Schedule] | None = None
    stopping: Stopping | Sequence[Stopping] | None = None
    test_data: Any = None
    test_clients: Iterable[ClientId] | None = None
    merge: Mapping[str, str | Merge] | None = None
    compression: Stage | Sequence[Stage] | None = None
    privacy: Mechanism | Sequence[Mechanism] | None = None
    executor: Executor | None = None
    device: str | torch.device | None = None
    checkpointing: Checkpointing | Sequence[Checkpointing] | None = None
    subscribers: Sequence[Callable[[Any], Any]] | None = None
    platform: Platform | None = None
    run_dir: str | os.PathLike[str] | None = None
    storage: Mirror | str | None = None
    assets: Mapping[str, bytes] | None = None

    def __post_init__(self) -> None:
        self._run_config = _checked(self)

    def start(self) -> AbstractAsyncContextManager[Run]:
        """Run in the background of an `async with` block. Leaving it stops the run, resumably."""
        return started(structs.replace(self._run_config, embedded=True))

    def run(self) -> RunResult:
        """Run to the end. It works in any thread, even one with an event loop, as in a notebook."""
        return blocking.run(self._run_config)


def _checked(given: Federation) -> RunConfig:
    task = one("task", given.task, "train", "FLTask.from_trainer_and_tester(train, test)")
    model = modules.without_parallelism(one("model", given.model, "state_dict", "Net()"))
    configure = arguments.config_by_round(given.config, task, model)
    roster = Roster(arguments.checked_clients(given.clients))
    if given.test_data is not None and not task.tests:
        raise InvalidInput("test_data needs a tester. Pass one to the task, or drop test_data.")
    settings = checked_settings(given)
    schedules = several("schedules", given.schedules, "adjust", 'schedules.Plateau("lr")')
    plan = _plan(given, settings, len(roster), schedules)
    names = [name for name, _ in modules.named_tensors(model)]
    local = {n for stage in plan.stages for n in stage.local_tensors(names, modules.unwrap(model))}
    layout = modules.layout_of(model, local.__contains__, settings.also_federate)
    unprotected = not (plan.protection or plan.masking or plan.strategy.aggregator)
    terms = fill(
        ProtocolConfig,
        vars(settings),
        rounds=plan.rounds,
        layout=layout,
        dynamic_state=unprotected and not layout.having("local"),
        stages=plan.stages,
        collect=plan.strategy.aggregator is not None,
        client_metrics=plan.client_metrics,
    )
    setup = fill(
        WorkerConfig,
        vars(settings),
        terms=terms,
        task=task,
        model=model,
        clients=given.clients if isinstance(given.clients, Mapping) else None,
        test_data=given.test_data,
        test_timeout=settings.test_timeout
        or arguments.test_timeout(settings.client_timeout, given.clients, given.test_data),
        device=arguments.checked_device(given.device, model),
    )
    keeping = several("checkpointing", given.checkpointing, "checkpointing", "KeepLastN(1)")
    tested = arguments.clients_to_test(given.test_clients, setup, roster)
    followed = tuple(
        followed_metrics(
            [
                *keeping,
                *plan.stopping,
                *schedules,
            ]
        )
    )
    arguments.refuse_untested(followed, setup, tested)
    followed += tuple(followed_metrics([plan.sampler]))
    keeping = keeping or (DefaultRetention("last", KeepLastN(1)),)
    adaptive = callable(given.config) or bool(schedules)
    settings.overlap = arguments.may_overlap(settings.overlap, task, plan, adaptive=adaptive)
    if settings.block_size is None and together_of(task) > 1:
        settings.block_size = together_of(task)
    executor, platform, run_dir = given.executor, given.platform, given.run_dir
    return RunConfig(
        settings=settings,
        setup=setup,
        plan=plan,
        roster=roster,
        config=configure,
        schedules=schedules,
        test_clients=tested,
        merge={name: merge_rule(rule) for name, rule in (given.merge or {}).items()},
        checkpointing=keeping[0]
        if isinstance(keeping[0], DefaultRetention)
        else ComposedCheckpointingStrategy(*keeping),
        executor=executor and one("executor", executor, "open", "executors.Processes()"),
        platform=get_platform() if platform is None else checked_platform(platform),
        subscriptions=arguments.subscriptions(given.subscribers),
        folder=None if run_dir is None else Path(run_dir).expanduser().resolve(),
        mirror=arguments.mirror(given.storage, run_dir),
        assets=dict(given.assets or {}),
        followed=followed,
        notices=(
            *(each for stage in plan.stages for each in stage_checks.misspelt_hooks(stage)),
            *advice.before_starting(setup, device_given=given.device is not None),
        ),
        origin=origin(),
    )


def _plan(
    given: Federation, settings: RunSettings, population: int, schedules: Sequence[Schedule]
) -> Plan:
    arguments.check_cohort(settings.cohort or population, settings.quorum, population)
    strategy = Strategy(given.strategy) if isinstance(given.strategy, Stage) else given.strategy
    plan = fill(
        Plan,
        vars(settings),
        rounds=checks.whole_number("rounds", given.rounds, at_least=1),
        population=population,
        strategy=one("strategy", strategy or FedAvg(), "stages", "strategies.FedAvg()"),
        sampler=given.sampler and one("sampler", given.sampler, "sample", "samplers.Uniform()"),
        compression=several(
            "compression", given.compression, "send", "a stage of fedcore.compression"
        ),
        stopping=several("stopping", given.stopping, "stopping", "stopping.EarlyStopping()"),
        real_time=bool(settings.over_select) or settings.round_deadline is not None,
        cohort_varies=any(getattr(each, "setting", "cohort") == "cohort" for each in schedules),
    )
    for mechanism in several("privacy", given.privacy, "adapt", "privacy.CentralDP(...)"):
        plan = mechanism.adapt(plan)
    arguments.refuse_unsound(plan)
    for stage in plan.stages:
        stage_checks.refuse_undeclared(stage)
    return plan
