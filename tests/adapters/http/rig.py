"""A small federation, and a coordinator with sites on loopback to run it."""

import time
from contextlib import ExitStack
from functools import partial

import anyio
import torch
from anyio.from_thread import start_blocking_portal
from torch import nn
from torch.nn.utils import skip_init
from torch.utils.data import DataLoader, TensorDataset

from fedcore import (
    ClientData,
    Context,
    Federation,
    FLTask,
    TestResult,
    TrainResult,
    executors,
    federate,
)
from fedcore_adapters.http import Coordinator, join, serve

NAMES = ("east", "north", "south")
TOKENS = {name: f"token-of-{name}-6f1c" for name in (*NAMES, "west")}


def net(width=13):
    """Built without the global generator, which a site in this process may be drawing on."""
    first, last = skip_init(nn.Linear, 7, width), skip_init(nn.Linear, width, 3)
    model = nn.Sequential(first, nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), last)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.3 if width < 100 else 0.01, generator=generator)
    return model


def rows(seed, count):
    x = torch.randn(count, 7, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def data_of(name):
    place = list(TOKENS).index(name)
    test = rows(10 + place, 9) if place != 1 else None
    return ClientData(train=rows(place, 16 + 8 * place), test=test, batch_size=8)


@federate.trainer.pytorch
def train(model: nn.Module, data: DataLoader, context: Context, lr: float = 0.1) -> TrainResult:
    """It keeps state, and its updates depend on it, so a lost or doubled turn shows."""
    turns = context.state["turns"] = context.state.get("turns", 0) + 1
    optimizer = torch.optim.SGD(model.parameters(), lr=lr / turns)
    for x, y in data:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        context.log("step", loss)
    return TrainResult(loss=loss, metrics={"turns": turns})


@federate.tester.pytorch
def evaluate(model: nn.Module, data: DataLoader) -> TestResult:
    with torch.no_grad():
        return TestResult(loss=sum(nn.functional.cross_entropy(model(x), y) for x, y in data))


TASK = FLTask.from_trainer_and_tester(train, evaluate)


def task_that(before):
    """The same task, which first calls `before(context)` in each turn."""

    @federate.trainer.pytorch
    def hooked(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        before(context)
        return train(model, data, context)

    return FLTask.from_trainer_and_tester(hooked, evaluate)


def federation(clients, executor, **settings):
    defaults = {"task": TASK, "model": net(), "rounds": 3}
    return Federation(clients=clients, executor=executor, **{**defaults, **settings})


def simulate(names=NAMES, **settings):
    clients = {name: data_of(name) for name in names}
    return federation(clients, executors.InProcess(), **settings).run()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self._portal = self.enter_context(start_blocking_portal())
        self.callback(self._portal.call, self._portal.stop, True)

    def coordinator(self, **settings):
        return Coordinator(**{"tokens": TOKENS, "executor": executors.InProcess(), **settings})

    def serve(self, coordinator, **settings):
        return self.enter_context(serve(coordinator, **settings))

    def start(self, coordinator, names=NAMES, **settings):
        """Run a federation in the background. Cancelling the future stops it."""
        return self.spawn(_run, federation(list(names), coordinator, **settings))

    def join(self, url, name, **settings):
        defaults = {"task": TASK, "model": net(), "data": data_of(name)}
        defaults |= {"executor": executors.InProcess()}
        defaults |= {} if "bundle" in settings else {"token": TOKENS[name]}
        return self.spawn(partial(join, url, **{**defaults, **settings}))

    def join_all(self, url, names=NAMES, **settings):
        return [self.join(url, name, **settings) for name in names]

    def spawn(self, function, *arguments):
        return Running(self._portal, function, *arguments)


class Running:
    """A task in the rig's event loop."""

    def __init__(self, portal, function, *arguments):
        async def scoped(task_status):
            with anyio.CancelScope() as scope:
                task_status.started(scope)
                return await function(*arguments)

        self._portal = portal
        self._future, self._scope = portal.start_task(scoped)

    def done(self):
        return self._future.done()

    def result(self):
        return self._future.result(120)

    def cancel(self):
        """Return once the task has cleaned up."""
        self._portal.call(self._scope.cancel)
        self.result()


async def _run(federation):
    async with federation.start() as run:
        return await run.result()
