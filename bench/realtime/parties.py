"""The coordinator and the sites, each a process. A turn is filled up to its time by sleeping."""

import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import torch
from torch import nn

from bench.machine import data_folder
from fedcore import ClientData, Context, Federation, TrainResult, data, executors, strategies
from fedcore.ports.executor import Executor
from fedcore.stopping import TargetMetric
from fedcore.training import LocalSGD, mlp
from fedcore_adapters.http import Coordinator, join, serve

SITES, TARGET, TURN, SLOWER = 8, 0.93, 0.25, 10
STRATEGIES = {"FedAvg": strategies.FedAvg(), "FedBuff": strategies.FedBuff(real_time=True)}
_TOKENS = {f"client-{site}": f"the-token-of-site-{site}" for site in range(SITES)}
_TRAINING: dict[str, Any] = {"steps": 50, "batch_size": 20}


class _Paced(LocalSGD, frozen=True):
    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        end = time.monotonic() + TURN * (SLOWER if context.client == "client-0" else 1)
        result = super().train(model, data, config, context)
        time.sleep(max(end - time.monotonic(), 0))
        return result


def load(seed: int) -> data.FederatedData:
    return data.load(data_folder("mnist"), clients=SITES, partition=data.Dirichlet(0.5), seed=seed)


def _model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return mlp((28, 28), 10)


def federation(
    seed: int, strategy: str, clients: Any, executor: Executor, folder: Path
) -> Federation:
    return Federation(
        LocalSGD(**_TRAINING),
        _model(seed),
        clients,
        rounds=1000,
        strategy=STRATEGIES[strategy],
        test_data=load(seed).test,
        stopping=TargetMetric("accuracy", TARGET, "highest"),
        executor=executor,
        run_dir=folder,
        seed=seed,
    )


async def _coordinate(port: int, seed: int, strategy: str, folder: Path) -> None:
    """The clock starts once every site is there."""
    coordinator = Coordinator(_TOKENS, executor=executors.InProcess())
    built = federation(seed, strategy, coordinator.sites, coordinator, folder)
    with serve(coordinator, port=port):
        async with built.start(paused=True) as run:
            while len(coordinator.connected()) < SITES:
                await anyio.sleep(0.05)
            await run.resume()
            await run.result()


def main() -> None:
    role, port, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    if role == "coordinator":
        anyio.run(_coordinate, port, seed, sys.argv[4], Path(sys.argv[5]))
    else:
        name = f"client-{sys.argv[4]}"
        own = {"model": _model(seed), "data": load(seed).clients[name], "token": _TOKENS[name]}
        site = partial(join, task=_Paced(**_TRAINING), executor=executors.InProcess(), **own)  # type: ignore[arg-type]
        anyio.run(site, f"http://127.0.0.1:{port}")
