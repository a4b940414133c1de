"""`Federation`: everything about a run, checked before any of it starts."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from fedcore.checkpointing import ComposedCheckpointingStrategy, KeepBest, KeepLastN
from fedcore.checkpointing.strategy import DefaultRetention
from fedcore.clients import ClientData, ClientId, Roster
from fedcore.engine import arguments, blocking, evaluation, replay, stage_checks
from fedcore.engine.arguments import one, several
from fedcore.engine.forking import Fork
from fedcore.engine.health import followed_metrics
from fedcore.engine.replay import Replay
from fedcore.engine.result import RunResult
from fedcore.engine.run import Run, started
from fedcore.engine.run_config import RunConfig
from fedcore.engine.warning_channel import origin
from fedcore.errors import InvalidInput
from fedcore.metrics import Merge, Metrics, merge_rules
from fedcore.platform import checked_platform, get_platform
from fedcore.ports.executor import Executor, ProtocolConfig, WorkerConfig
from fedcore.ports.model import BindsModel, as_given
from fedcore.ports.plan import ENDLESS, ChecksTask, Mechanism, Plan, StrategyLike
from fedcore.ports.platform import Mirror, Platform
from fedcore.ports.policy import Checkpointing, Sampler, Schedule, Stopping
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.settings import checks
from fedcore.settings.run import RunSettings, checked_settings, fill
from fedcore.strategies import FedAvg, Strategy
from fedcore.tasks import bind
from fedcore.weights import modules
from fedcore.work import advice
from fedcore.work.groups import block_size_for


@dataclass(eq=False, repr=False)
class Federation(RunSettings):
    """A task, a model and clients, and how to federate them. docs/federation.md has each setting.

    Building one starts nothing and changes nothing, the model included. It can be run any number
    of times: from the beginning without a `run_dir`, and from where it was with one.
    """

    task: Task | BindsModel | Callable[..., Any]
    model: Any
    clients: Mapping[Any, Any] | Iterable[Any]
    rounds: int | None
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
    snapshots: Checkpointing | Sequence[Checkpointing] | None = None
    subscribers: Sequence[Callable[[Any], Any]] | None = None
    platform: Platform | None = None
    run_dir: str | os.PathLike[str] | None = None
    storage: Mirror | str | None = None
    assets: Mapping[str, bytes] | None = None

    def __post_init__(self) -> None:
        self._run_config = _checked(self)

    def start(self, *, paused: bool = False) -> AbstractAsyncContextManager[Run]:
        """Run in the background of an `async with` block. Leaving it stops the run, resumably.

        A run that starts `paused` takes commands for its first round.
        """
        return started(structs.replace(self._trainable(), embedded=True, paused=paused))

    def run(self) -> RunResult:
        """Run to the end. It works in any thread, even one with an event loop, as in a notebook."""
        try:
            return blocking.run(self._trainable())
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                "The run is stopped, and nothing is kept. With run_dir=, run() would resume it."
                if self.run_dir is None
                else f"The completed rounds are in {self.run_dir}. Call run() again to go on."
            )
            raise

    def evaluate(self, weights: evaluation.Tested = None) -> Metrics:
        """Test, without training: a `state_dict`, a model or a result. The default is the newest
        weights in `run_dir`, or else the model's own."""
        return evaluation.evaluate(self._run_config, weights)

    def cross_evaluate(
        self, weights: evaluation.Tested = None
    ) -> dict[ClientId, dict[ClientId, Metrics]]:
        """Every client's own model on every client's data: `[model's][data's][split][name]`."""
        return evaluation.cross_evaluate(self._run_config, weights)

    def fork(
        self,
        at: int,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        without: Iterable[ClientId] = (),
        server_lr: float | None = None,
        **settings: Any,
    ) -> "Federation":
        """A federation whose run begins after round `at` of this one's, with any other `settings`.

        A `config` changes the keys that it has. The clients `without` never answer. It has no
        subscribers and no storage but those that it is given.
        """
        known = [each.name for each in dataclasses.fields(self)]
        for name in settings.keys() - known:
            raise InvalidInput(f"There is no setting {name!r}.{checks.did_you_mean(name, known)}")
        parent, changed = self._run_config, set(settings)
        if server_lr is not None:
            changed.add("server_lr")
        if isinstance(config := settings.get("config"), Mapping):
            changed = changed - {"config"} | {f"config.{key}" for key in config}
            settings["config"] = _updated(self.config or {}, dict(config))
        own: dict[str, Any] = {"run_dir": run_dir, "storage": None, "subscribers": None}
        if run_dir is None:
            own["snapshots"] = None
        if not isinstance(self.clients, Collection):  # An iterator, which is used up by now.
            own["clients"] = parent.setup.clients or parent.roster
        fork = dataclasses.replace(self, **own | settings)
        added = {} if "clients" in settings else dict(parent.added)
        child = structs.replace(fork._run_config, added=added)
        past = Fork(parent, child, at=at, without=without, server_lr=server_lr, changed=changed)
        fork._run_config = structs.replace(child, past=past)
        return fork

    def replay(self) -> Replay:
        """Run the rounds in `run_dir` again, in memory, and compare each with the log."""
        return replay.replay(self._run_config)

    def __repr__(self) -> str:
        run_config = self._run_config
        facts = {
            "model": type(as_given(run_config.setup.model)).__name__,
            "clients": len(run_config.roster) + len(run_config.test_only),
            "rounds": self.rounds,
            "cohort": self.cohort or "all",
            "strategy": type(run_config.plan.strategy).__name__,
            "run_dir": self.run_dir and repr(str(self.run_dir)),
        }
        return f"Federation({', '.join(f'{key}={value}' for key, value in facts.items())})"

    def _trainable(self) -> RunConfig:
        if not self._run_config.roster:
            arguments.check_trainable(min(self._run_config.test_only), ClientData())
        return self._run_config


def _updated(config: Any, changes: dict[str, Any]) -> Any:
    if callable(config):
        return lambda round: {**config(round), **changes}
    return {**config, **changes}


def _checked(given: Federation) -> RunConfig:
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
    tested = arguments.clients_to_test(given.test_clients, setup, roster, test_only)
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
        tests_all=given.test_clients is None and task.tests and plan.client_metrics,
        added={},
    )


def _plan(
    given: Federation, settings: RunSettings, population: int, schedules: Sequence[Schedule]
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
