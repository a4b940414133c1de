"""Testing one set of weights: centrally, and on the clients' own data."""

from collections.abc import Callable, Sequence

from fedcore.clients import ClientId
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import JobGroup, JobScheduler, JobSpec
from fedcore.engine.round_metrics import RoundMetrics
from fedcore.errors import RunFailed
from fedcore.ports.jobs import Assignment, Broadcast, Outcome, blocks


def start_tests(
    scheduler: JobScheduler,
    broadcast: Broadcast,
    clients: Sequence[ClientId],
    state_of: Callable[[ClientId], bytes | None],
    *,
    central: bool,
    racing: bool = False,
) -> JobGroup:
    def assign(client: ClientId | None) -> Assignment:
        return Assignment(client, None if client is None else state_of(client))

    specs: list[JobSpec] = [(broadcast, [None])] if central else []
    specs += ((broadcast, part) for part in blocks(clients, len(clients) if racing else None))
    return scheduler.start("test", specs, assign, racing=racing)


def finish_tests(
    scheduler: JobScheduler,
    group: JobGroup,
    metrics: RoundMetrics,
    health: RunHealth,
    deadline: float | None = None,
) -> list[Outcome]:
    """A client's test may fail, or miss the deadline. The central one may not."""
    outcomes = [each for result in scheduler.results(group, deadline) for each in result.outcomes]
    if deadline is not None:  # They came in any order, and the mean of their metrics has one.
        places = {clients[0]: place for place, (_, clients) in enumerate(group.specs)}
        outcomes.sort(key=lambda outcome: places[outcome.client])
    for outcome in outcomes:
        if outcome.client is None and outcome.status != "done":
            raise RunFailed(f"The central test failed in round {metrics.round}: {outcome.problem}")
        health.heard(outcome)
        if outcome.status == "done":
            metrics.measured(outcome)
        else:
            metrics.failure(outcome, "test")
    return outcomes
