"""`Federation`: everything about a run, checked before any of it starts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedcore.checkpointing import ComposedCheckpointingStrategy, KeepLastN
from fedcore.clients import ClientData, ClientId, Roster
from fedcore.engine import arguments, blocking
from fedcore.engine.arguments import one, several
from fedcore.engine.run import Run, RunResult, started
from fedcore.engine.run_config import RunConfig
from fedcore.errors import InvalidInput
from fedcore.metrics import Merge, merge_rule
from fedcore.platform import checked_platform, get_platform
from fedcore.ports.executor import Executor, ProtocolConfig, WorkerConfig
from fedcore.ports.plan import Mechanism, Plan, StrategyLike
from fedcore.ports.platform import Mirror, Platform
from fedcore.ports.policy import Checkpointing, Sampler, Schedule, Stopping
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.settings import checks
from fedcore.strategies import FedAvg
from fedcore.weights import modules


class Federation:
    """A task, a model and clients, and how to federate them. docs/federation.md has each setting.

    Building one starts nothing and changes nothing, the model included. It can be run any number
    of times: from the beginning without a `run_dir`, and from where it was with one.
    """

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        clients: Mapping[Any, ClientData] | Iterable[ClientId],
        rounds: int,
        *,
        cohort: int | None = None,
        strategy: StrategyLike | None = None,
        sampler: Sampler | None = None,
        config: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None,
        schedules: Schedule | Sequence[Schedule] | None = None,
        stopping: Stopping | Sequence[Stopping] | None = None,
        test_data: Any = None,
        test_every: int = 1,
        test_clients: Iterable[ClientId] | None = None,
        merge: Mapping[str, str | Merge] | None = None,
        compression: Stage | Sequence[Stage] | None = None,
        measure_bytes: bool = False,
        privacy: Mechanism | Sequence[Mechanism] | None = None,
        executor: Executor | None = None,
        overlap: bool | None = None,
        block_size: int | None = None,
        threads: int = 1,
        device: str | torch.device | None = None,
        quorum: int = 1,
        client_timeout: float | None = None,
        over_select: int = 0,
        round_deadline: float | None = None,
        max_examples: int = 10**9,
        checkpointing: Checkpointing | Sequence[Checkpointing] | None = None,
        subscribers: Sequence[Callable[[Any], Any]] | None = None,
        platform: Platform | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        storage: Mirror | str | None = None,
        assets: Mapping[str, bytes] | None = None,
        seed: int = 0,
    ) -> None:
        one("task", task, "train", "FLTask.from_trainer_and_tester(train, test)")
        model = modules.without_parallelism(one("model", model, "state_dict", "Net()"))
        configure = arguments.config_by_round(config, task, model)
        roster = Roster(arguments.checked_clients(clients))
        if test_data is not None and not task.tests:
            raise InvalidInput("test_data needs a tester. Pass one to the task, or drop test_data.")
        for name, seconds in {
            "client_timeout": client_timeout,
            "round_deadline": round_deadline,
        }.items():
            if seconds is not None:
                checks.number(name, seconds, above=0)
        planned = several("schedules", schedules, "adjust", 'schedules.Plateau("lr")')
        over_select = checks.whole_number("over_select", over_select, at_least=0)

        plan = Plan(
            rounds=checks.whole_number("rounds", rounds, at_least=1),
            population=len(roster),
            cohort=arguments.checked_cohort(cohort, quorum, len(roster)),
            strategy=one("strategy", strategy or FedAvg(), "stages", "strategies.FedAvg()"),
            sampler=sampler and one("sampler", sampler, "sample", "samplers.Uniform()"),
            quorum=quorum,
            compression=several(
                "compression", compression, "send", "a stage of fedcore.compression"
            ),
            stopping=several("stopping", stopping, "stopping", "stopping.EarlyStopping()"),
            real_time=bool(over_select) or round_deadline is not None,
            cohort_varies=any(getattr(each, "setting", "cohort") == "cohort" for each in planned),
        )
        for mechanism in several("privacy", privacy, "adapt", "privacy.CentralDP(...)"):
            plan = mechanism.adapt(plan)
        arguments.refuse_unsound(plan)

        inner = modules.unwrap(model)
        terms = ProtocolConfig(
            seed=checks.whole_number("seed", seed, at_least=0, below=2**63),
            rounds=plan.rounds,
            layout=modules.layout_of(
                model, lambda n: any(s.stays_local(n, inner) for s in plan.stages)
            ),
            stages=plan.stages,
            collect=plan.strategy.aggregator is not None,
            client_metrics=plan.client_metrics,
            measure_bytes=measure_bytes,
            max_examples=checks.whole_number("max_examples", max_examples, at_least=1, below=2**53),
        )
        setup = WorkerConfig(
            terms=terms,
            task=task,
            model=model,
            clients=clients if isinstance(clients, Mapping) else None,
            test_data=test_data,
            threads=checks.whole_number("threads", threads, at_least=1),
            device=arguments.checked_device(device, model),
            client_timeout=client_timeout,
        )
        keeping = several("checkpointing", checkpointing, "checkpointing", "KeepLastN(1)")
        tested = arguments.clients_to_test(test_clients, setup, roster)
        arguments.refuse_untested([*keeping, *plan.stopping, *planned], setup, tested)
        self._run_config = RunConfig(
            setup=setup,
            plan=plan,
            roster=roster,
            config=configure,
            schedules=planned,
            block_size=arguments.block_size(block_size, task),
            over_select=over_select,
            round_deadline=round_deadline,
            overlap=arguments.may_overlap(
                overlap, task, plan, adaptive=callable(config) or bool(planned)
            ),
            test_every=checks.whole_number("test_every", test_every, at_least=1),
            test_clients=tested,
            merge={name: merge_rule(rule) for name, rule in (merge or {}).items()},
            checkpointing=ComposedCheckpointingStrategy(*keeping or [KeepLastN(1)]),
            executor=executor and one("executor", executor, "open", "executors.Processes()"),
            platform=get_platform() if platform is None else checked_platform(platform),
            subscriptions=arguments.subscriptions(subscribers),
            folder=None if run_dir is None else Path(run_dir).expanduser().resolve(),
            mirror=arguments.mirror(storage, run_dir),
            assets=dict(assets or {}),
        )

    def start(self) -> AbstractAsyncContextManager[Run]:
        """Run in the background of an `async with` block. Leaving it stops the run, resumably."""
        return started(self._run_config)

    def run(self) -> RunResult:
        """Run to the end. It works in any thread, even one with an event loop, as in a notebook."""
        return blocking.run(self._run_config)
