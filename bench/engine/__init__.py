"""The engine's own costs: the bus, the store, the host's loop, the workers' balance, and scale."""

import argparse
import asyncio
import gc
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from bench.machine import hardware
from fedcore import (
    ClientData,
    Context,
    FedcoreWarning,
    Federation,
    FLTask,
    LazyClients,
    TrainResult,
    events,
    executors,
    federate,
)
from fedcore.stores.database import Database
from fedcore.stores.log import EventLog
from fedcore.training import LocalSGD, mlp


class Tick(events.Event, frozen=True):
    value: float


@federate.trainer.pytorch
def idle(model: nn.Module, data: TensorDataset) -> TrainResult:
    return TrainResult(loss=0.0)


def _idle(
    population: int, cohort: int, rounds: int, model: nn.Module, **settings: Any
) -> Federation:
    clients = LazyClients(population, lambda client: ClientData([client]))
    return Federation(FLTask(idle), model, clients, rounds, cohort=cohort, **settings)


def _round_seconds(federation: Federation) -> float:
    ends = [event.time for event in federation.run().store.events(events.RoundCompleted)]
    return float(np.median(np.diff(ends)))


def bus() -> str:
    """From `publish`, through the log, to one `async for`; and from the log's pages alone."""
    count, done = 300_000, threading.Event()

    def config(round: int) -> dict[str, Any]:
        if round > 1:
            done.wait()
        return {}

    async def main() -> str:
        settings = {"config": config, "executor": executors.InProcess()}
        async with _idle(1, 1, 2, nn.Linear(1, 1), **settings).start() as run:
            await anext(run.events(events.RoundTimed))
            rates = []
            for publishing in (True, False):
                began, stream = time.perf_counter(), run.events(Tick)
                for _ in range(count // 5000):
                    for _ in range(5000 * publishing):
                        run.publish(Tick(1.0))
                    for _ in range(5000):
                        await anext(stream)
                rates.append(count / (time.perf_counter() - began))
            began = time.perf_counter()
            for _ in range(count // 5000):
                recent = run.events(Tick, after=stream.cursor - 5000)
                for _ in range(5000):
                    await anext(recent)
            rates.append(count / (time.perf_counter() - began))
            done.set()
        return (
            f"{rates[2]:,.0f} events/s delivered from memory, {rates[1]:,.0f} read back from the "
            f"log, {rates[0]:,.0f} published, logged and delivered"
        )

    return asyncio.run(main())


def store() -> str:
    count = 300_000
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder, "log.sqlite"), writable=True)
        log, began = EventLog(database, lambda batch: None), time.perf_counter()
        for round in range(count // 5000):
            for client in range(5000):
                log.append(events.MetricRecorded("loss", 0.5, 50, "train", client, round=round))
            log.commit()
        seconds = time.perf_counter() - began
        log.close()
        database.close()
    return f"{count / seconds:,.0f} events/s committed to disk, 5,000 a transaction"


def loop() -> str:
    """The longest that a 1 ms timer is late, from before a run's start until after its end."""

    async def main(federation: Federation) -> float:
        worst = 0.0

        async def watch() -> None:
            nonlocal worst
            while True:
                began = time.perf_counter()
                await asyncio.sleep(0.001)
                worst = max(worst, time.perf_counter() - began - 0.001)

        watcher = asyncio.create_task(watch())
        async with federation.start() as run:
            await run.result()
        watcher.cancel()
        return worst

    def longest(model: nn.Module) -> str:
        with tempfile.TemporaryDirectory() as folder:
            return f"{asyncio.run(main(_idle(20, 20, 4, model, run_dir=folder))) * 1000:.1f} ms"

    large, many = nn.Linear(5000, 5000), nn.Sequential(*(nn.Linear(4, 4) for _ in range(1000)))
    waits = f"{longest(large)} with 100 MB of weights, and {longest(many)} with 2,000 tensors"
    gc.freeze()
    waits += f", or {longest(many)} after gc.freeze()"
    gc.unfreeze()
    return f"the host's loop waits at most {waits}"


def cancel() -> str:
    @federate.trainer.pytorch
    def hang(model: nn.Module, data: TensorDataset, context: Context) -> TrainResult:
        context.log("hanging", 1)
        time.sleep(600)
        return TrainResult()

    async def main() -> float:
        clients = dict.fromkeys("ab", ClientData([0]))
        async with Federation(FLTask(hang), nn.Linear(1, 1), clients, 1).start() as run:
            await anext(run.events(events.MetricRecorded))
            began = time.perf_counter()
        return time.perf_counter() - began

    return f"hung workers are gone {asyncio.run(main()) * 1000:.0f} ms after the block is left"


def balance() -> str:
    sizes = np.random.default_rng(0).lognormal(np.log(50), 1, 1000).clip(1, 5000).astype(int)
    x, y = torch.rand(5000, 784), torch.randint(10, (5000,))
    clients = {i: ClientData(TensorDataset(x[:size], y[:size])) for i, size in enumerate(sizes)}
    marks = []

    def mark(event: events.Event) -> None:
        if isinstance(event, events.RoundCompleted) and event.round in (5, 55):
            workers = psutil.Process().children(recursive=True)
            working = sum(sum(each.cpu_times()[:2]) for each in workers)
            marks.append((time.perf_counter(), working))

    settings: dict[str, Any] = {"executor": executors.Processes(2), "subscribers": [mark]}
    run = Federation(LocalSGD(), mlp((784,), 10), clients, 60, cohort=50, **settings).run()
    elapsed, working = np.subtract(marks[1], marks[0])
    turns = [turn for turn in run.store.events(events.UpdateAccepted) if 5 < turn.round <= 55]
    span = max(t.started + t.seconds for t in turns) - min(t.started for t in turns)
    return (
        f"on log-normal sizes, 2 workers are on a core for {working / (2 * elapsed):.1%} of the "
        f"time, and inside a client's turn for {sum(t.seconds for t in turns) / (2 * span):.1%}"
    )


def scale() -> str:
    cases = [(10**6, 100, 30), (10**6, 1000, 8), (10**6, 10_000, 4), (1000, 100, 30)]
    lines = []
    for population, cohort, rounds in cases:
        seconds = _round_seconds(_idle(population, cohort, rounds, nn.Linear(10, 2)))
        lines.append(f"{cohort:,} of {population:,}: {seconds / cohort * 1e6:.0f} µs a client")
    return "; ".join(lines)


PARTS: dict[str, Callable[[], str]] = {
    part.__name__: part for part in (bus, store, loop, cancel, balance, scale)
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench engine", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    chosen = parser.parse_args(argv).only
    print(hardware())
    warnings.simplefilter("ignore", FedcoreWarning)  # These trainers do nothing, on purpose.
    for name in chosen:
        print(f"{name}: {PARTS[name]()}", flush=True)
    return 0
