"""From a `Federation`'s arguments to its `RunConfig`, with every check that needs no run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from fedcore.checkpointing import ComposedCheckpointingStrategy, KeepBest, KeepLastN
from fedcore.checkpointing.strategy import DefaultRetention
from fedcore.clients import Roster
from fedcore.engine import arguments, stage_checks
from fedcore.engine.arguments import one, several
from fedcore.engine.health import followed_metrics
from fedcore.engine.run_config import RunConfig
from fedcore.engine.warning_channel import origin
from fedcore.errors import InvalidInput
from fedcore.metrics import merge_rules
from fedcore.platform import checked_platform, get_platform
from fedcore.ports.executor import ProtocolConfig, WorkerConfig
from fedcore.ports.plan import ENDLESS, ChecksTask, Plan
from fedcore.ports.policy import Checkpointing, Schedule
from fedcore.ports.stage import Stage
from fedcore.settings import checks
from fedcore.settings.run import RunSettings, checked_settings, fill
from fedcore.strategies import FedAvg, Strategy
from fedcore.tasks import bind
from fedcore.weights import modules
from fedcore.work import advice
from fedcore.work.groups import block_size_for

if TYPE_CHECKING:
    from fedcore.engine.federation import Federation


def run_config_of(given: "Federation") -> RunConfig:
    settings = checked_settings(given)
    roster = Roster(clients := arguments.checked_clients(given.clients))
    if not roster:
        raise InvalidInput("There are no clients. Pass clients={name: ClientData(train=...)}.")
    data = clients if isinstance(clients, Mapping) else None
    task, model, data = structs.astuple(bind(given.task, given.model, data, settings.seed))
    configure = arguments.config_by_round(given.config, task, model)
    held = data.items() if isinstance(data, dict) else ()
    test_only = frozenset(name for name, own in held if own.train is None)
    roster = roster.changed((), test_only)
    if given.test_data is not None and not task.tests:
        raise InvalidInput("test_data needs a tester. Pass one to the task, or drop test_data.")
    schedules = several("schedules", given.schedules, "adjust", 'schedules.Plateau("lr")')
    bare_plan = _plan(given, settings, max(len(roster), 1), schedules)
    privacy = several("privacy", given.privacy, "adapt", "privacy.CentralDP(...)")
    plan = arguments.with_privacy(bare_plan, privacy)
    for mechanism in privacy:
        if isinstance(mechanism, ChecksTask):
            mechanism.check_task(task, model, configure(1))
    for stage in plan.stages:
        stage_checks.refuse_undeclared(stage)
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
        clients=data,
        test_data=given.test_data,
        test_timeout=settings.test_timeout
        or arguments.test_timeout(settings.client_timeout, data, given.test_data),
        device=arguments.checked_device(given.device, model, given.executor),
    )
    keeping = several("checkpointing", given.checkpointing, "checkpointing", "KeepLastN(1)")
    if isinstance(given.test_clients, str | int):
        raise InvalidInput(f"test_clients takes a list, such as [{given.test_clients!r}].")
    named = None if given.test_clients is None else list(given.test_clients)
    asked = {"overlap": settings.overlap, "block_size": settings.block_size, "test_clients": named}
    tested = arguments.clients_to_test(named, setup, roster, test_only)
    snapshots = several("snapshots", given.snapshots, "checkpointing", "KeepEvery(10)")
    if snapshots and given.run_dir is None:
        raise InvalidInput("snapshots= keeps states in a run's folder. Pass run_dir= too.")
    if settings.baseline and setup.test_data is None and not tested:
        raise InvalidInput("baseline=True needs a tester, and test_data= or clients to test.")
    followed = tuple(followed_metrics([*keeping, *snapshots, *plan.stopping, *schedules]))
    arguments.refuse_untested(followed, setup, tested)
    followed += tuple(followed_metrics([plan.sampler]))
    keeping = keeping or (DefaultRetention("last", KeepLastN(1)),)
    adaptive = callable(given.config) or bool(schedules)
    settings.overlap = arguments.may_overlap(settings.overlap, task, plan, adaptive=adaptive)
    settings.block_size = settings.block_size or block_size_for(
        setup, roster, plan.cohort or len(roster), configure
    )
    executor, platform, run_dir = given.executor, given.platform, given.run_dir
    return RunConfig(
        settings=settings,
        asked=frozenset(name for name, value in asked.items() if value),
        setup=setup,
        plan=plan,
        roster=roster,
        config=configure,
        schedules=schedules,
        test_clients=tested,
        merge=merge_rules(given.merge or {}),
        checkpointing=keeping[0]
        if isinstance(keeping[0], DefaultRetention)
        else ComposedCheckpointingStrategy(*keeping),
        executor=executor and one("executor", executor, "open", "executors.Processes()"),
        platform=get_platform() if platform is None else checked_platform(platform),
        subscriptions=arguments.subscriptions(given.subscribers),
        folder=None if run_dir is None else Path(run_dir).expanduser().resolve(),
        mirror=arguments.mirror(given.storage, run_dir),
        assets=_checked_assets(given.assets or {}),
        followed=followed,
        notices=(
            *(each for stage in plan.stages for each in stage_checks.misspelt_hooks(stage)),
            *advice.before_starting(setup, device_given=given.device is not None),
        ),
        origin=origin(),
        bare_plan=bare_plan,
        privacy=privacy,
        snapshots=ComposedCheckpointingStrategy(*snapshots) if snapshots else None,
        best_by=next(((each.name, each.direction, each.split) for each in _best(keeping)), None),
        test_only=test_only,
        tests_all=named is None and task.tests and plan.client_metrics,
        added={},
    )


def _plan(
    given: "Federation", settings: RunSettings, population: int, schedules: Sequence[Schedule]
) -> Plan:
    arguments.check_cohort(settings.cohort or population, settings.quorum, population)
    strategy = Strategy(given.strategy) if isinstance(given.strategy, Stage) else given.strategy
    return fill(
        Plan,
        vars(settings),
        rounds=ENDLESS
        if given.rounds is None
        else checks.whole_number("rounds", given.rounds, at_least=1),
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


def _checked_assets(assets: Any) -> dict[str, bytes]:
    if not isinstance(assets, Mapping) or not all(
        isinstance(name, str) and isinstance(body, bytes | bytearray | memoryview)
        for name, body in assets.items()
    ):
        raise InvalidInput('assets must map names to bytes, such as {"notes.txt": b"..."}.')
    return dict(assets)


def _best(policies: Iterable[Checkpointing]) -> Iterator[KeepBest]:
    for policy in policies:
        if isinstance(policy, ComposedCheckpointingStrategy):
            yield from _best(policy.children)
        elif isinstance(policy, KeepBest):
            yield policy
