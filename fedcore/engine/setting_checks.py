"""Warnings about settings that are each valid, and yet cannot work in this run."""

from collections.abc import Iterator

from fedcore.clients import ClientData
from fedcore.engine.run_config import RunConfig
from fedcore.engine.steering import RoundSetup
from fedcore.ports.jobs import Notice
from fedcore.ports.plan import ArrivalScheduler, Plan
from fedcore.ports.policy import Settings
from fedcore.ports.task import ChecksSettings
from fedcore.samplers import ByLoss, Uniform, Weighted
from fedcore.strategies.clock import SynchronousScheduler
from fedcore.strategies.fedbuff import BufferedScheduler
from fedcore.strategies.robust import KrumAggregator

Unused = Iterator[tuple[str, str]]
"""Each setting's name, with the cause and then the fix."""


def notices(
    run_config: RunConfig, now: RoundSetup, settings: Settings, overlaps: bool
) -> Iterator[Notice]:
    """`now` and `settings` are those of this start's first round, so the host's commands count."""
    unused = (
        *_of_tests_and_task(run_config, now, settings),
        *_of_rounds(run_config, now, overlaps),
    )
    for name, why in unused:
        yield Notice("setting-unused", f"{name} has no effect, since {why}, or leave it out.", name)
    plan, rule = run_config.plan, run_config.plan.strategy.aggregator
    needed = max(plan.quorum, rule.needs if isinstance(rule, KrumAggregator) else 0)
    if (most := _most_updates(plan, settings.cohort)) is not None and most < needed:
        who = "The quorum" if most < plan.quorum else "Krum"
        yield Notice(
            "round-too-small",
            f"{who} needs {needed} updates, and a round has at most {most}, so every round will "
            "keep the old model. Raise cohort, or with FedBuff its buffer.",
        )


def _of_tests_and_task(run_config: RunConfig, now: RoundSetup, settings: Settings) -> Unused:
    setup, given = run_config.setup, run_config.settings
    held = {**setup.clients, **now.added} if isinstance(setup.clients, dict) else {}
    central = setup.test_data
    tested = central is not None or now.test_clients is None or bool(now.test_clients)
    if "test_clients" in run_config.asked:
        named = ((client, held[client]) for client in now.test_clients or () if client in held)
        if not setup.task.tests:
            yield "test_clients", "the task has no tester. Give it one"
        elif not run_config.plan.client_metrics:
            yield "test_clients", "privacy withholds the clients' metrics. Pass client_metrics=True"
        elif bare := [client for client, data in named if data.val is None and data.test is None]:
            yield f"{bare[0]!r} in test_clients", "it has no val or test data. Give it some"
    if given.test_every > 1 and not tested:
        yield "test_every", "nothing is tested. Pass a tester and test_data="
    if given.test_timeout and central is None:
        yield "test_timeout", "it limits only the central test. Pass test_data="
    if isinstance(setup.task, ChecksSettings):
        own = central if isinstance(central, ClientData) else ClientData(test=central)
        data = [*held.values(), own] if held else []
        yield from setup.task.unused_settings(data, settings.config, tested=tested)


def _of_rounds(run_config: RunConfig, now: RoundSetup, overlaps: bool) -> Unused:
    plan, given = run_config.plan, run_config.settings
    if not plan.cohort_varies:
        if given.over_select and (now.cohort or len(now.roster)) >= len(now.roster):
            yield "over_select", "the cohort is all the clients. Pass a smaller cohort="
        leaves_none_out = isinstance(plan.sampler, ByLoss) or (
            isinstance(plan.sampler, Weighted) and all(plan.sampler.weights.values())
        )
        if leaves_none_out and now.cohort is None:
            yield "sampler", "the cohort is all the clients. Pass cohort="
    if given.quorum > max(plan.quorum, 1):
        yield "quorum", "CentralDP steps however few updates there are. Use LocalDP"
    by_arrival = plan.real_time or isinstance(plan.strategy.pacing, ArrivalScheduler)
    if "block_size" in run_config.asked and given.block_size != 1 and by_arrival:
        yield "block_size", "updates count one by one as they arrive. Use rounds that wait for all"
    if "overlap" in run_config.asked and not given.overlap:
        yield (
            "overlap",
            "each round needs the last one's result first. Do without stopping rules, schedules, "
            "a config function, deadlines, and samplers or stages that wait for it",
        )
    elif "overlap" in run_config.asked and not overlaps:
        yield "overlap", "this executor takes one round at a time. Use executors.Processes()"


def _most_updates(plan: Plan, cohort: int) -> int | None:
    """None if a round's size cannot be known beforehand."""
    pacing = plan.strategy.pacing
    if plan.cohort_varies:
        return None
    if isinstance(pacing, BufferedScheduler | ArrivalScheduler):
        return pacing.goal(cohort)
    bounded = isinstance(plan.sampler, Uniform | Weighted | ByLoss | None)
    return cohort if bounded and isinstance(pacing, SynchronousScheduler | None) else None
