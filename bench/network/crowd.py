"""Many sites connected at once, all in every round. Their result must be the simulation's."""

import resource
from functools import partial
from typing import Any

import anyio
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench.network.stage import peak_gib, seconds_a_round, staged
from fedcore import ClientData, Federation, events, executors
from fedcore.training import LocalSGD
from fedcore_adapters.http import join

_ROUNDS = 3
_HEARTBEAT = 60
"""The sites share this machine, where an idle poll costs them more than the coordinator."""


def measure(count: int) -> dict[str, Any]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    federation = partial(Federation, task=LocalSGD(), model=nn.Linear(16, 4), rounds=_ROUNDS)
    groups = [range(0, count, 2), range(1, count, 2)]
    connected: list[int] = []
    with staged(_sites, groups, heartbeat=_HEARTBEAT) as (coordinator, processes):

        def count_sites(event: events.Event) -> None:
            if isinstance(event, events.RoundStarted) and event.round > 1:
                connected.append(len(coordinator.connected()))

        result = federation(
            clients=range(count), executor=coordinator, subscribers=[count_sites]
        ).run()
        for process in processes:
            process.result()
    peak = peak_gib()
    clients = {client: _data(client) for client in range(count)}
    simulated = federation(clients=clients, executor=executors.InProcess()).run()
    updates = {(e.round, e.client) for e in result.store.events(events.UpdateAccepted)}
    same = result.weights_sha256 == simulated.weights_sha256
    return {
        "sites connected": min(connected),
        "updates counted": f"{len(updates)} of {count * _ROUNDS}",
        "the simulation's bytes": same,
        "seconds a round": round(seconds_a_round(result), 2),
        "coordinator's peak GiB": peak,
        "target met": same and min(connected) == count and len(updates) == count * _ROUNDS,
    }


def _data(client: int) -> ClientData:
    x = torch.randn(10, 16, generator=torch.Generator().manual_seed(client))
    return ClientData(train=TensorDataset(x, x[:, :4].argmax(1)))


def _sites(url: str, tokens: dict[int, str]) -> None:
    """Each is a whole `join`, with its own token, connections and model."""
    site = partial(join, url, task=LocalSGD(), executor=executors.InProcess(), patience=120)
    own = [
        partial(site, token=token, model=nn.Linear(16, 4), data=_data(client))
        for client, token in tokens.items()
    ]

    async def together() -> None:
        async with anyio.create_task_group() as tasks:
            for each in own:
                tasks.start_soon(each)

    anyio.run(together)
