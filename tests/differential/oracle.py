"""A federation against the same loop run alone, and against FedAvg written out by hand.

Each zoo beside this file is a script, so its classes reach workers as a user's do:

    python tests/differential/torch_models.py [--workers | --fast] [NAME ...]

It prints what differs, and its exit status is 1 if anything does.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedcore import ClientData, Context, Federation, FLTask, TestResult, TrainResult, federate
from fedcore.events import MethodChosen
from fedcore.executors import InProcess, Processes
from fedcore.training import LocalSGD
from fedcore.training.groups import rule

ROUNDS, LR, BATCH = 2, 0.05, 8
SIZES = (22, 12, 35)


def features(*shape, dtype=torch.float32):
    return lambda count: torch.randn(count, *shape, dtype=dtype)


def tokens(count):
    return torch.randint(3, 30, (count, 6))


def ready_batches(x, y):
    return list(zip(x.split(BATCH), y.split(BATCH), strict=True))


def scores(model, x):
    outputs = model(x)
    return getattr(outputs, "logits", outputs).flatten(1)[:, :3]


def fit(model, batches, between=None):
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for x, y in batches:
        if between is not None:
            between(model)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores(model, x), y).backward()
        optimizer.step()


@torch.no_grad()
def measure(model, x, y):
    outputs = scores(model.eval(), x)
    loss = nn.functional.cross_entropy(outputs, y).item()
    return {"loss": loss, "f1": macro_f1(outputs, y)}


def macro_f1(outputs, y):
    return float(f1_score(y, outputs.argmax(1), average="macro"))


@dataclass
class Case:
    model: Callable[[], nn.Module]
    inputs: Callable = field(default_factory=lambda: features(4))
    between: Callable | None = None
    """What the trainer does to the model before each step."""
    give: Callable = lambda x, y: DataLoader(
        TensorDataset(x, y), BATCH, generator=torch.Generator()
    )
    """A client's rows, as fedcore gets them."""
    read: Callable = lambda data: data
    """How the trainer makes batches of what it is handed."""
    used: Callable = ready_batches
    """The batches that must come of it, told without `give`."""
    wants: type = DataLoader
    local_sgd: bool = False
    warns: str | None = None
    """The result cannot be right, and this is the code of the cause."""
    refused: str | None = None
    """It cannot be run at all, and the error has these words."""
    unsendable: bool = False
    """Python cannot pickle it, so on workers it must be refused, with the executor that works."""
    settings: dict = field(default_factory=dict)


def _task(case, given):
    if case.local_sgd:
        metrics = {"f1": macro_f1}
        batching = {} if isinstance(given, DataLoader) else {"batch_size": BATCH, "shuffle": False}
        return LocalSGD(lr=LR, **batching, metrics=metrics, test_batch_size=7)

    @federate.trainer.pytorch
    def train(model: nn.Module, data: case.wants, context: Context) -> TrainResult:
        torch.manual_seed(10 * context.round + context.client)
        fit(model, case.read(data), case.between)
        return TrainResult()

    @federate.tester.pytorch
    def test(model: nn.Module, data: Dataset) -> TestResult:
        found = measure(model, *data.tensors)
        return TestResult(loss=found.pop("loss"), metrics=found)

    return FLTask.from_trainer_and_tester(train, test)


def _built(case):
    torch.manual_seed(0)
    return case.model()


def _alone(case, rows):
    model = _built(case)
    for round in range(1, ROUNDS + 1):
        torch.manual_seed(10 * round)
        fit(model, case.used(*rows[0]), case.between)
    return model


def _fedavg(case, rows):
    model = _built(case)
    for round in range(1, ROUNDS + 1):
        states, counts = [], []
        for client, (x, y) in enumerate(rows):
            (local := _built(case)).load_state_dict(copy.deepcopy(model.state_dict()))
            torch.manual_seed(10 * round + client)
            fit(local, batches := case.used(x, y), case.between)
            states.append(local.state_dict())
            counts.append(sum(len(y) for _, y in batches))
        model.load_state_dict(_mean(states, [count / sum(counts) for count in counts]))
    return model


def _mean(values, shares):
    first = values[0]
    if isinstance(first, dict):
        mean = copy.copy(first)  # A state_dict has the versions of its layers on it.
        mean.update({key: _mean([each[key] for each in values], shares) for key in first})
        return mean
    if all(_close(each, first, 0) for each in values):
        return first
    if _is_continuous(first):
        return sum(share * each for share, each in zip(shares, values, strict=True))
    return torch.stack(values).amax(0) if torch.is_tensor(first) else max(values)


def _is_continuous(value):
    if torch.is_tensor(value):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def _close(got, wanted, tolerance=2e-4):
    if isinstance(wanted, str | torch.dtype):
        return got == wanted
    try:
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance / 20)
    except (AssertionError, TypeError):
        return False
    return True


def differences(case, clients, executor):
    torch.manual_seed(1)
    *rows, held_out = [(case.inputs(n), torch.randint(3, (n,))) for n in (*SIZES[:clients], 30)]
    given = [case.give(*each) for each in rows]
    result = Federation(
        task=_task(case, given[0]),
        model=_built(case),
        clients=dict(enumerate(map(ClientData, given))),
        test_data=TensorDataset(*held_out),
        rounds=ROUNDS,
        block_size=clients,
        executor=executor,
        **case.settings,
    ).run()
    codes = {each.code for each in result.warnings}
    if case.warns is not None:
        yield from [f"warns of {codes}, and not of {case.warns}"] * (case.warns not in codes)
        return
    yield from (f"warns: {each.code}: {each.message}" for each in result.warnings)
    expected = (_alone if clients == 1 else _fedavg)(case, rows)
    got, wanted = result.model.state_dict(), copy.deepcopy(expected.state_dict())
    if wrong := [name for name in {*got, *wanted} if not _close(got.get(name), wanted.get(name))]:
        yield f"the state_dict differs in {sorted(wrong)[:4]}"
    start = _built(case)
    if _close(start.state_dict(), wanted):
        yield "the case trains nothing"
    (loaded := start.state_dict()).update(result.weights)
    start.load_state_dict(loaded)
    x, y = held_out
    metrics = measure(expected, x, y)  # An observer goes on observing, so this is its first look.
    if not _close({name: result.metrics["test"][name] for name in metrics}, metrics, 2e-3):
        yield f"the metrics are {result.metrics['test']}, not {metrics}"
    with torch.no_grad():
        expected.load_state_dict(wanted)
        predictions = scores(expected.eval(), x)
        for name, model in (("result.model", result.model), ("result.weights", start)):
            if not _close(scores(model.eval(), x), predictions, 2e-3):
                yield f"the predictions of {name} differ"


def fast_differences(case):
    """`fast=True` against `fast=False`, with all clients in one group wherever the model allows."""
    torch.manual_seed(1)
    rows = [TensorDataset(case.inputs(n), torch.randint(3, (n,))) for n in SIZES]

    def loss(outputs, y):
        return nn.functional.cross_entropy(outputs.flatten(1)[:, :3], y)

    def run(fast):
        task = LocalSGD(loss, lr=LR, batch_size=BATCH, momentum=0.5, fast=fast)
        clients = dict(enumerate(map(ClientData, rows)))
        settings = {"block_size": len(rows), "executor": InProcess(), **case.settings}
        return Federation(task, _built(case), clients, ROUNDS, **settings).run()

    def one_group(clients, given):
        return [rule.Choice(list(clients), list(given.usage.factorable))]

    plain = run(False)
    with mock.patch.object(rule, "choices", one_group):
        fast = run(True)
    print(*{each.method[:150] for each in fast.store.events(MethodChosen)}, file=sys.stderr)
    if not _close(fast.model.state_dict(), plain.model.state_dict()):
        yield "fast=True ends elsewhere"
    if {each.code for each in fast.warnings} != {each.code for each in plain.warnings}:
        yield f"fast=True warns of {fast.warnings}, and not of {plain.warnings}"


def main(zoo):
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", action="store_true")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with Processes(1) if given.workers else nullcontext(InProcess()) as executor:
        found = count_differences(zoo, given, executor)
    print(f"{len(given.names or zoo)} cases, {found} differences")
    sys.exit(bool(found))


def count_differences(zoo, given, executor):
    found = 0
    for name in given.names or zoo:
        for clients in (3,) if given.fast or given.workers else (1, 3):
            try:
                case = zoo[name]
                found_here = (
                    fast_differences(case) if given.fast else differences(case, clients, executor)
                )
                problems = list(found_here)
            except Exception as error:
                unsent = given.workers and zoo[name].unsendable
                words = "executors.InProcess()" if unsent else zoo[name].refused
                problems = (
                    [] if words and words in str(error) else [f"{type(error).__name__}: {error}"]
                )
            for problem in problems:
                print(f"{name}, {clients} clients: {problem}", flush=True)
            found += len(problems)
    return found
