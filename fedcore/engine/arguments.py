"""Checking `Federation`'s arguments, so that a mistake fails at once and names its fix."""

import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from importlib.metadata import entry_points
from itertools import islice
from numbers import Number
from typing import Any, TypeVar, cast

import torch
from torch import nn

from fedcore.clients import ClientData, ClientId, Roster, as_client_data, is_loader_or_dataset
from fedcore.compression import TopK
from fedcore.compression.lossy import Lossy
from fedcore.errors import InvalidInput, UnsoundMix
from fedcore.ports.executor import ChecksDevice, WorkerConfig
from fedcore.ports.plan import ArrivalScheduler, Mechanism, Plan
from fedcore.ports.platform import Mirror
from fedcore.ports.stage import Capability, capabilities_of
from fedcore.ports.task import Task
from fedcore.samplers import Uniform
from fedcore.settings.checks import plain
from fedcore.stores.event_codec import by_name
from fedcore.subscribers import Subscription
from fedcore.tasks import FLTask
from fedcore.tasks.optimizers import with_specs
from fedcore.weights.devices import is_spread, require_device
from fedcore.work.data_forms import is_pair
from fedcore.work.examples import length_of

T = TypeVar("T")


def one(name: str, value: T, method: str, example: str) -> T:
    if isinstance(value, type):
        raise InvalidInput(
            f"{name}= takes an instance, not a class. Call it: {value.__name__}(...)."
        )
    if not hasattr(value, method):
        raise InvalidInput(f"{name}= cannot be a {type(value).__name__}. Pass, say, {example}.")
    return value


def several(name: str, given: Any, method: str, example: str) -> tuple[Any, ...]:
    """For a setting that takes nothing, one thing or a list."""
    values = () if given is None else given if isinstance(given, list | tuple) else [given]
    return tuple(one(name, value, method, example) for value in values)


def config_by_round(
    config: Any, task: Task, model: nn.Module
) -> Callable[[int], Mapping[str, Any]]:
    accepted: set[frozenset[str]] = set()
    fixed = dict(config) if isinstance(config, Mapping) else {} if config is None else config

    def of_round(round: int) -> Mapping[str, Any]:
        values = fixed(round) if callable(fixed) else fixed
        if not isinstance(values, Mapping):
            raise InvalidInput(
                "config must be a dict, or a function from the round to a dict, "
                f"but it gave a {type(values).__name__}."
            )
        if frozenset(values) not in accepted:
            task.check(model, values)
            accepted.add(frozenset(values))
        return with_specs(values, model) if isinstance(task, FLTask) else values

    of_round(1)
    return of_round


def checked_clients(clients: Any) -> Iterable[Any]:
    """A dict of `ClientData`, a lazy mapping, or names alone. Data in a list is named by place."""
    one_client = is_loader_or_dataset(clients) or is_pair(clients)
    if isinstance(clients, str) or one_client or not isinstance(clients, Iterable):
        raise InvalidInput(
            f"clients= cannot be one {type(clients).__name__}. Pass a list of the clients' loaders "
            "or data sets, or a dict of them by name."
        )
    clients = clients if isinstance(clients, Collection) else list(clients)
    if not isinstance(clients, Mapping):
        if _is_name(next(iter(clients), "")):
            return cast(Iterable[Any], clients)
        if all(type(each) is tuple and len(each) == 2 and _is_name(each[0]) for each in clients):
            Roster([name for name, _ in clients])  # It refuses a name that is listed twice.
            clients = dict(clients)
        else:
            clients = dict(enumerate(clients))
    if isinstance(clients, dict):
        if not all(isinstance(data, ClientData) for data in clients.values()):
            clients = {name: as_client_data(name, data) for name, data in clients.items()}
        for name, data in clients.items():
            if data.val is None and data.test is None:
                check_trainable(name, data)
    return cast(Iterable[Any], clients)


def _is_name(value: Any) -> bool:
    return isinstance(value, str | bytes | Number)


def check_trainable(name: ClientId, data: Any) -> None:
    if as_client_data(name, data).train is None:
        raise InvalidInput(f"Client {name!r} has no training data. Pass ClientData(train=...).")


def with_privacy(plan: Plan, mechanisms: Iterable[Mechanism]) -> Plan:
    for mechanism in mechanisms:
        plan = mechanism.adapt(plan)
    refuse_unsound(plan)
    return plan


def check_cohort(size: int, quorum: int, population: int) -> None:
    if size > population:
        raise InvalidInput(f"cohort={size} is more than the {population} clients. Lower it.")
    if quorum > size:
        raise InvalidInput(f"quorum={quorum} can never be met by a cohort of {size}. Lower it.")


def refuse_unsound(plan: Plan) -> None:
    if plan.real_time and plan.strategy.pacing is not None:
        raise UnsoundMix(
            "over_select and round_deadline decide whose updates count, and so does this strategy, "
            "on a simulated clock or by arrival. Remove them, or use another strategy."
        )
    briefs = Capability.BRIEFS in capabilities_of(*plan.stages)
    if briefs and isinstance(plan.strategy.pacing, ArrivalScheduler):
        raise UnsoundMix(
            "Secure aggregation and other interactive stages need a round's clients before it "
            "begins, which real_time=True cannot know. Remove one of the two."
        )
    for stage in plan.stages if plan.strategy.aggregator else ():
        if Capability.NEEDS_SUM in capabilities_of(stage):
            raise UnsoundMix(
                f"{type(stage).__name__} needs the plain mean of the updates, which a robust rule "
                "replaces. Drop one of the two; FedProx works with robust rules."
            )
    lossy = [stage for stage in plan.stages if isinstance(stage, Lossy)]
    if any(isinstance(stage, TopK) for stage in lossy[1:]):
        raise UnsoundMix(
            f"TopK needs the whole update, but {type(lossy[0]).__name__} comes before it. "
            "Put TopK first in compression=, and only once."
        )


def may_overlap(asked: bool | None, task: Task, plan: Plan, *, adaptive: bool) -> bool:
    """Whether a round can be prepared before the last one's metrics and state are saved."""
    wanted = getattr(task, "pure", False) if asked is None else asked
    blind = not getattr(plan.sampler or Uniform(), "reads_store", True)
    hooked = capabilities_of(*plan.stages) & (Capability.ANNOUNCES | Capability.BRIEFS)
    waits = adaptive or hooked or plan.stopping or plan.strategy.pacing or plan.real_time
    return bool(wanted) and blind and not waits


def refuse_untested(
    followed: Iterable[tuple[str, str, str]], setup: WorkerConfig, tested: Sequence[ClientId] | None
) -> None:
    """A policy that waits for a test metric that can never come would do nothing."""
    if setup.test_data is None and tested is not None and not tested:
        for policy, split, _ in followed:
            if split in ("val", "test"):
                raise InvalidInput(
                    f"{policy} follows a {split!r} metric, but nothing is tested. "
                    'Pass a tester and test_data=, or give it split="train".'
                )


def test_timeout(client_timeout: float | None, clients: Any, test_data: Any) -> float | None:
    """The default: as long as a client may take for as many rows, and for at least five turns."""
    if client_timeout is None:
        return None
    some = islice(clients.values(), 1000) if isinstance(clients, dict) else ()
    usual = statistics.median_low([length_of(data.train) or 1 for data in some] or [1])
    rows = length_of(test_data.test if isinstance(test_data, ClientData) else test_data)
    return client_timeout * max(5, (rows or 1000) / usual)


def checked_device(device: str | torch.device | None, model: nn.Module, executor: object) -> str:
    places = [tensor.device for tensor in model.parameters()]
    if device is None:
        return str(places[0]) if places else "cpu"
    try:
        chosen = torch.device(device)
        torch.get_device_module(chosen)
    except (RuntimeError, TypeError) as error:
        raise InvalidInput(
            f'device={device!r} is unknown. Use "cpu" or "cuda". ({error})'
        ) from None
    if chosen.index is None and is_spread(model, chosen):  # One worker, not one for each card.
        chosen = next(place for place in places if place.type == chosen.type)
    check = executor.check_device if isinstance(executor, ChecksDevice) else require_device
    check(str(chosen))
    return str(chosen)


def clients_to_test(
    named: Iterable[ClientId] | None,
    setup: WorkerConfig,
    roster: Roster,
    test_only: Collection[ClientId],
) -> Sequence[ClientId] | None:
    if not (setup.task.tests and setup.terms.client_metrics):
        return ()
    if named is not None:
        chosen = sorted(set(plain(list(named))), key=str)
        if unknown := [name for name in chosen if name not in roster and name not in test_only]:
            raise InvalidInput(f"test_clients names {unknown[0]!r}, which is not a client.")
        return chosen
    if isinstance(setup.clients, dict):
        splits = ((name, setup.clients[name]) for name in sorted(setup.clients))
        return [name for name, data in splits if data.val is not None or data.test is not None]
    # Sites are asked. A lazy mapping is not, since that would load every client.
    return roster if setup.clients is None else None


def subscriptions(subscribers: Any) -> tuple[Subscription, ...]:
    found = []
    for each in [subscribers] if callable(subscribers) else subscribers or ():
        if not callable(each):
            raise InvalidInput(
                f"The subscriber {each!r} is not callable. Pass a function of an event."
            )
        if isinstance(each, type) and "__call__" in dir(each):
            raise InvalidInput(
                f"subscribers= takes an instance, not a class. Call it: {each.__name__}(...)."
            )
        own = getattr(each, "subscription", each)  # A subscriber may bring its own options.
        found.append(own if isinstance(own, Subscription) else Subscription(each))
        by_name(found[-1].kinds)
    return tuple(found)


def mirror(storage: Mirror | str | None, run_dir: object) -> Mirror | None:
    if storage is not None and run_dir is None:
        raise InvalidInput("storage= mirrors a run folder. Pass run_dir= too.")
    if not isinstance(storage, str):
        return storage and one("storage", storage, "push", '"s3://bucket/run"')
    (entry,) = entry_points(group="fedcore.storage", name="fsspec")
    made: Mirror = entry.load()(storage)
    return made
