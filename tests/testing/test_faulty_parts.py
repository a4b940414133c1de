"""Each suite must catch the mistakes that it is there for."""

import random
from contextlib import contextmanager

import pytest
import torch
from msgspec import field, structs

from fedcore import open_run, testing
from fedcore.checkpointing import Delete, Save
from fedcore.executors import InProcess
from fedcore.platform import GenericPlatform
from fedcore.ports.jobs import Finished
from fedcore.ports.stage import Stage


def caught(words):
    return pytest.raises(testing.Nonconformance, match=words)


class Altered:
    """`part`, with some methods replaced. Each replacement gets `part` first."""

    def __init__(self, part, **methods):
        self._part = part
        vars(self).update({n: lambda *a, f=f, **k: f(part, *a, **k) for n, f in methods.items()})

    def __getattr__(self, name):
        return getattr(self._part, name)


def without_state(session, job):
    assignments = tuple(structs.replace(each, state=None) for each in job.assignments)
    session.submit(structs.replace(job, assignments=assignments))


def one_bit_off(session, job):
    result = session.take(job)
    if result.total:
        result.total.delta["3.bias"].view(torch.int32).add_(1)
    return result


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"submit": without_state}, "must give what Runner.perform gives"),
        ({"take": one_bit_off}, "must give what Runner.perform gives"),
        ({"poll": lambda s, t: [n for n in s.poll(t) if type(n) is Finished]}, "Context.log"),
        ({"poll": lambda s, t: s.poll(t) * 2}, "had already finished"),
        ({"abandon": lambda s: s.submit(s.last)}, "was abandoned"),
    ],
)
def test_executors(methods, words):
    def remembering(session, job):
        session.last = job
        session.submit(job)

    class Faulty:
        @contextmanager
        def open(self, setup, venue):
            with InProcess().open(setup, venue) as session:
                yield Altered(session, **{"submit": remembering, **methods})

    with caught(words):
        testing.check_executor(Faulty(), isolates=False)


@pytest.mark.parametrize(
    ("method", "answer", "words"),
    [
        ("get_distributed_addresses", (2, ["a:1", "b:1"]), "rank must be"),
        ("get_distributed_addresses", (0, ["a", "b"]), "host:port"),
        ("get_platform_context", {"when": object()}, "plain JSON"),
        ("create_checkpoint_directories", ["/no/one", "/no/other"], "must make"),
        ("get_default_callbacks", ["print"], "callable"),
    ],
)
def test_platforms(tmp_path, method, answer, words):
    platform = GenericPlatform(tmp_path)
    setattr(platform, method, lambda *arguments, **options: answer)
    with caught(words):
        testing.check_platform(platform)


def test_a_platform_with_an_async_callback_passes(tmp_path):
    heard = []

    async def callback(event):
        heard.append(event)

    platform = GenericPlatform(tmp_path)
    platform.get_default_callbacks = lambda: [callback]
    testing.check_platform(platform)
    assert heard


def latest_best(store, name, direction=None, split="test"):
    best = store.find_round(name, direction, split)
    series = store.series(name, split)
    return best and max(round for round, value in series.items() if value == series[best])


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"find_round": latest_best}, "find_round"),
        ({"events": lambda s, *kinds, after, **rest: s.events(*kinds, **rest)}, "matching events"),
        ({"load": lambda s, round: s.load(5)}, "round's weights"),
    ],
)
def test_event_stores(methods, words):
    with caught(words):
        testing.check_event_store(lambda folder: Altered(open_run(folder), **methods))


class Policy:
    def __init__(self, answer):
        self.answer, self.seen = answer, set()

    def sample(self, draw):
        self.seen.add(draw.round)
        return self.answer(self, draw)

    def checkpointing(self, round, store):
        self.seen.add(round)
        return self.answer(self, round, store)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda _, draw: random.sample(draw.clients, draw.size), "global generator"),
        (lambda self, draw: [draw.clients[len(self.seen) - 1]], "new instance"),
        (lambda _, draw: [draw.clients[0]] * 2, "twice"),
        (lambda _, draw: range(draw.size), "items of draw.clients"),
    ],
)
def test_samplers(answer, words):
    with caught(words):
        testing.check_sampler(Policy(answer))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda _, round, store: None, "must be a list"),
        (lambda self, round, store: [Save()] * (len(self.seen) % 2), "new instance"),
        (lambda _, round, store: [Save(), Delete(round - 2)], "may delete only"),
        (lambda _, round, store: [Save(), *map(Delete, store.checkpoints()[:1])], "deletes more"),
    ],
)
def test_checkpointing(answer, words):
    with caught(words):
        testing.check_checkpointing(Policy(answer))


class Remembers(Stage, frozen=True):
    """It starts each run afresh, so only a restart shows where it keeps its momentum."""

    kept: dict = field(default_factory=dict)

    def settings(self):
        return {}

    def start(self, server):
        self.kept.clear()

    def step(self, delta, total, server):
        self.kept.update({n: t + self.kept.get(n, 0) / 2 for n, t in delta.items()})
        return {name: tensor.clone() for name, tensor in self.kept.items()}


class Unseeded(Stage, frozen=True):
    def step(self, delta, total, server):
        return {name: tensor * random.SystemRandom().random() for name, tensor in delta.items()}


class Scribbles(Stage, frozen=True):
    def step(self, delta, total, server):
        server.weights["3.bias"].mul_(0.9)
        return delta


class Raises(Stage, frozen=True):
    def send(self, update, visit):
        return 1 / (update.client != "c") and update


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        (Remembers(), "resumed"),
        (Unseeded(), "second run"),
        (Scribbles(), "read only"),
        (Raises(), "(?s)sound client.*ZeroDivisionError"),
    ],
)
def test_stages(stage, words):
    with caught(words):
        testing.check_strategy(stage)
