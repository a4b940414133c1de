"""A host's commands take effect between rounds, last through a restart, or are refused."""

import asyncio
import decimal
import http
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedcore import (
    ClientData,
    Context,
    LazyClients,
    TrainResult,
    errors,
    events,
    executors,
    federate,
    open_run,
    privacy,
    samplers,
    strategies,
)
from fedcore.stores.committer import RoundCommitter
from fedcore.training import LocalSGD
from tests import small

pytestmark = pytest.mark.anyio

WEST = ClientData(train=small.rows(12, 7), test=small.rows(5, 8), batch_size=4)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


class Held:
    """A trainer that stands still in one round until it is released."""

    def __init__(self, round):
        self.entered, self.released = threading.Event(), threading.Event()

        def hold(model, context):
            if context.round == round:
                self.entered.set()
                assert self.released.wait(60)

        self.trainer = small.doing(hold)

    async def reached(self):
        assert await anyio.to_thread.run_sync(self.entered.wait, 60)


def trained_in(store, round):
    return [each.client for each in store.events(events.UpdateAccepted, round=round)]


async def test_commands_in_mid_round_are_durable_at_once_and_hold_from_the_next(tmp_path):
    held = Held(2)
    federation = small.federation(held.trainer, rounds=4, run_dir=tmp_path, strict=True)
    async with federation.start() as run:
        await held.reached()
        assert await run.configure(cohort=2, server_lr=0.5) == 3
        assert await run.add_clients({"west": WEST}) == 3
        assert await run.remove_clients(["c0", "c1", "c2"]) == 3
        with open_run(tmp_path) as store:
            kinds = events.RunConfigured, events.ClientsAdded, events.ClientsRemoved
            assert [(e.round, e.first_round) for e in store.events(*kinds)] == [(2, 3)] * 3
        held.released.set()
        result = await run.result()
    assert trained_in(result.store, 2) == ["c0", "c1", "c2", "c3"]
    assert trained_in(result.store, 3) == trained_in(result.store, 4) == ["c3", "west"]
    assert list(result.store.series("clients/loss")) == [3, 4]
    assert federation.replay().first_difference is None


async def test_a_pause_waits_for_the_round_and_keeps_the_workers():
    executor = executors.Processes(1)
    settings = {"task": LocalSGD(), "executor": executor, "rounds": None}
    async with small.federation(**settings).start() as run:
        await anext(run.events(events.RoundCompleted))
        await run.pause()
        paused = run.store.last(events.RoundCompleted).round
        assert repr(run) == f"Run(paused, round={paused})"
        assert run.store.last(events.RoundStarted).round == paused
        assert small.same(run.model().state_dict(), run.store.load(paused))
        first = await run.add_clients({"west": WEST})
        assert await run.configure(rounds=paused + 2, config={"lr": 0.5}) == first == paused + 1
        await run.resume()
        result = await run.result()
    assert (result.reason, result.rounds, result.warnings) == ("completed", paused + 2, ())
    assert small.same(run.model().state_dict(), result.weights)

    def members(draw):
        return [name for name in draw.clients if name != "west" or draw.round >= first]

    scheduled = small.federation(
        task=LocalSGD(),
        clients=small.clients() | {"west": WEST},
        sampler=type("Members", (), {"sample": staticmethod(members)})(),
        config=lambda round: {"lr": 0.5 if round >= first else 0.1},
        rounds=paused + 2,
    )
    assert result.weights_sha256 == scheduled.run().weights_sha256


async def test_a_run_that_starts_paused_is_steered_from_its_first_round_and_can_be_left():
    async with small.federation().start(paused=True) as run:
        assert await run.configure(config={"lr": np.float64(0.3)}) == 1
        assert small.same(run.model().state_dict(), small.net().state_dict())
        await run.resume()
        result = await run.result()
        with pytest.raises(errors.InvalidInput, match="has ended"):
            await run.configure(rounds=9)
    assert result.weights_sha256 == small.federation(config={"lr": 0.3}).run().weights_sha256
    async with small.federation().start(paused=True) as run:
        pass
    assert ((await run.result()).reason, (await run.result()).rounds) == ("stopped", 0)


async def test_the_model_is_never_older_than_a_round_that_was_heard_of(monkeypatch):
    complete, seen = RoundCommitter.complete, []

    def complete_and_look(self, round, *more):
        before = run.model().state_dict()
        complete(self, round, *more)
        seen.append((before, run.model().state_dict()))

    monkeypatch.setattr(RoundCommitter, "complete", complete_and_look)
    async with small.federation(rounds=1).start(paused=True) as run:
        await run.resume()
        result = await run.result()
    ((before, after),) = seen
    assert small.same(before, small.net().state_dict())
    assert small.same(after, result.weights)


async def test_trainers_hear_of_a_new_last_round():
    told = []
    trainer = small.doing(lambda model, context: told.append(context.rounds))
    async with small.federation(trainer, clients=small.clients(1)).start(paused=True) as run:
        await run.configure(rounds=2)
        await run.resume()
        await run.result()
    assert (told, run.store.planned_rounds()) == ([2, 2], 2)


DP = {"noise_multiplier": 0.1, "clip": 1.0, "delta": 1e-5, "key": "k" * 16}
SPEEDS = dict.fromkeys(small.clients(), 1)
REFUSED = {
    "nothing": ({}, "configure", {}, "Nothing is to change"),
    "an unknown key": ({}, "configure", {"config": {"rl": 0.1}}, "no such parameter"),
    "a bad value": ({"task": LocalSGD()}, "configure", {"config": {"epochs": 0}}, "epochs"),
    "a tensor": ({}, "configure", {"config": {"lr": torch.ones(1)}}, "holds a Tensor"),
    "a negative rate": ({}, "configure", {"server_lr": -1}, "server_lr"),
    "a cohort too large": ({}, "configure", {"cohort": 5}, "more than the 4 clients"),
    "below the quorum": ({"quorum": 3}, "configure", {"cohort": 2}, "quorum=3"),
    "half of it bad": ({}, "configure", {"config": {"lr": 9.0}, "cohort": 0}, "cohort"),
    "a client twice": ({}, "add_clients", {"clients": {"c0": WEST}}, "a client already"),
    "a number among names": ({}, "add_clients", {"clients": {7: WEST}}, "all with integers"),
    "no data": ({}, "add_clients", {"clients": ["west"]}, "has no data"),
    "no rows": ({}, "add_clients", {"clients": {"w": None}}, "no training data"),
    "one name": ({}, "remove_clients", {"clients": "c0"}, "in a list"),
    "a stranger": ({}, "remove_clients", {"clients": ["c1", "C0"]}, "Did you mean 'c0'"),
    "everyone": ({}, "remove_clients", {"clients": small.clients()}, "No client would be left"),
    "under the cohort": ({"cohort": 4}, "remove_clients", {"clients": ["c0"]}, "cohort=4"),
    "a private cohort": (
        {"privacy": privacy.CentralDP(**DP)},
        "configure",
        {"cohort": 2},
        "budget",
    ),
    "a private population": (
        {"privacy": privacy.LocalDP(**DP)},
        "add_clients",
        {"clients": {"west": WEST}},
        "budget",
    ),
    "too few to mask": (
        {"privacy": privacy.SecureAggregation(threshold=4)},
        "remove_clients",
        {"clients": ["c0"]},
        "threshold of 4",
    ),
    "too few for Krum": ({"strategy": strategies.Krum()}, "configure", {"cohort": 2}, "Krum needs"),
    "too few for the buffer": (
        {"strategy": strategies.FedBuff(buffer=4)},
        "remove_clients",
        {"clients": ["c0"]},
        "buffer is 4",
    ),
    "no speed": (
        {"strategy": strategies.FedBuff(speeds=SPEEDS)},
        "add_clients",
        {"clients": {"west": WEST}},
        "speeds lacks",
    ),
    "no weight": (
        {"sampler": samplers.Weighted(SPEEDS)},
        "add_clients",
        {"clients": {"west": WEST}},
        "weights lacks",
    ),
}


@pytest.mark.parametrize(
    ("settings", "command", "arguments", "words"), REFUSED.values(), ids=REFUSED
)
def test_a_refused_command_changes_nothing(settings, command, arguments, words):
    async def main():
        async with small.federation(**settings).start(paused=True) as run:
            with pytest.raises(errors.InvalidInput, match=words):
                await getattr(run, command)(**arguments)
            await run.resume()
            return await run.result()

    result = asyncio.run(main())
    assert result.weights_sha256 == small.federation(**settings).run().weights_sha256
    assert not result.store.events(events.RunConfigured, events.ClientsAdded, events.ClientsRemoved)


async def test_rounds_that_have_begun_cannot_be_taken_back_but_may_be_the_last():
    held = Held(3)
    async with small.federation(held.trainer, rounds=None, test_every=9).start() as run:
        await held.reached()
        with pytest.raises(errors.InvalidInput, match="round 3 has begun"):
            await run.configure(rounds=2)
        await run.configure(rounds=3)
        held.released.set()
        result = await run.result()
    assert result.metrics == small.federation().run().metrics


def steered(federation, *commands):
    """Each command is given before the first round, from a thread without an event loop."""

    async def main():
        async with federation.start(paused=True) as run:
            with ThreadPoolExecutor() as threads:
                for command in (*commands, lambda controls: controls.resume()):
                    await asyncio.wrap_future(threads.submit(command, run.controls))
            return await run.result()

    return asyncio.run(main())


def test_data_that_no_worker_can_get_is_refused():
    def add(controls):
        with pytest.raises(errors.InvalidInput, match="cannot be sent to a worker"):
            controls.add_clients({"west": ClientData(train=threading.Lock())})

    result = steered(small.federation(executor=executors.Processes(1), rounds=1), add)
    assert (result.reason, result.warnings) == ("completed", ())


async def test_another_thread_can_steer_from_a_loop_of_its_own():
    async with small.federation().start(paused=True) as run:

        async def steer():
            await run.pause()
            await run.configure(rounds=1)
            await run.resume()

        await anyio.to_thread.run_sync(asyncio.run, steer())
        assert (await run.result()).rounds == 1


def test_a_restart_needs_the_data_of_a_client_that_was_added(tmp_path):
    add = [lambda c: c.add_clients({"west": WEST}), lambda c: c.remove_clients(["c0"])]
    steered(small.federation(run_dir=tmp_path, rounds=1), *add)
    with pytest.raises(errors.InvalidInput, match=r"'west'.*clients= lacks it"):
        small.federation(run_dir=tmp_path).run()
    everyone = small.clients() | {"west": WEST}
    result = small.federation(run_dir=tmp_path, clients=everyone, strict=True).run()
    del everyone["c0"]
    assert result.weights_sha256 == small.federation(clients=everyone).run().weights_sha256


def test_a_restart_is_compared_with_the_clients_that_the_commands_left(tmp_path):
    def differs(rounds, clients):
        result = small.federation(rounds=rounds, run_dir=tmp_path, clients=clients).run()
        return [each.message for each in result.warnings if each.round == rounds - 1]

    first = small.federation(rounds=1, run_dir=tmp_path)
    steered(first, lambda c: c.add_clients({"west": WEST}), lambda c: c.remove_clients(["c0"]))
    everyone = small.clients() | {"west": WEST}
    staying = {name: data for name, data in everyone.items() if name != "c0"}
    (message,) = differs(2, everyone | {"west": everyone["c1"]})
    assert "What differs: the clients' data." in message
    assert len(differs(3, everyone | {"east": WEST})) == 1
    differs(4, everyone)
    assert differs(5, staying) == differs(6, everyone) == []


def test_a_trainer_gets_a_changed_config_as_it_was_given_also_after_a_restart(tmp_path):
    given, told = {"betas": (0.9, 0.99), "layers": [(1, [2, ()]), {3: ("a",)}]}, []

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, **config) -> TrainResult:
        told.append(config)
        return TrainResult()

    def federation(rounds):
        return small.federation(train, clients=small.clients(1), rounds=rounds, run_dir=tmp_path)

    def configure(controls):
        for altered in ({1, 2}, http.HTTPStatus.OK, decimal.Decimal(1), torch.Size([1])):
            with pytest.raises(errors.InvalidInput, match=f"holds a {type(altered).__name__}"):
                controls.configure(config={"value": [altered]})
        controls.configure(config=given)

    steered(federation(1), configure)
    federation(2).run()
    federation(2).fork(1).run()
    assert told == [given] * 3


def test_a_change_holds_until_the_program_passes_another_value(tmp_path):
    told = []

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context, lr: float) -> TrainResult:
        told.append(lr)
        return small.train(model, data, context)

    def federation(rounds, lr):
        one = small.clients(1)
        return small.federation(
            train, clients=one, rounds=rounds, config={"lr": lr}, run_dir=tmp_path
        )

    steered(federation(1, 0.1), lambda controls: controls.configure(config={"lr": 0.2}, rounds=2))
    assert federation(1, 0.1).run().warnings == ()
    assert federation(3, 0.1).run().warnings == ()
    assert small.codes(federation(4, 0.3).run()) == ["run-differs"]
    assert told == [0.2, 0.2, 0.2, 0.3]


def test_more_rounds_never_overspend_a_privacy_budget():
    budget = privacy.CentralDP(epsilon=3, delta=1e-5, clip=1.0)
    result = steered(small.federation(privacy=budget), lambda c: c.configure(rounds=None))
    assert (result.rounds, "budget is spent" in result.reason) == (3, True)
    with pytest.raises(errors.UnsoundMix, match="rounds=None"):
        small.federation(privacy=budget, rounds=None)


def test_a_million_lazy_clients_can_lose_one_and_gain_one():
    lazy = LazyClients(10**6, lambda number: ClientData(train=small.rows(8, number)))
    last = type("Last", (), {"sample": lambda self, draw: draw.clients[-2:]})()
    result = steered(
        small.federation(clients=lazy, cohort=2, sampler=last, rounds=1),
        lambda controls: controls.add_clients({2 * 10**6: WEST}),
        lambda controls: controls.remove_clients([10**6 - 1]),
    )
    assert trained_in(result.store, 1) == [10**6 - 2, 2 * 10**6]


def pulled_to(target, strength):
    x = torch.full((1, 1), strength)
    return ClientData(train=TensorDataset(x, x * target))


@pytest.mark.parametrize("change", ["add", "remove"])
def test_scaffold_finds_the_optimum_of_the_clients_that_it_has_now(change, tmp_path):
    pulls = {"a": (0.0, 1.0), "b": (3.0, 2.0), "c": (-9.0, 1.5)}
    clients = {name: pulled_to(*pull) for name, pull in pulls.items()}
    two = {name: clients[name] for name in "ab"}

    def federation(rounds):
        return small.federation(
            task=LocalSGD(nn.MSELoss(), lr=0.03, epochs=5),
            model=nn.Linear(1, 1, bias=False),
            clients=two if change == "add" else clients,
            strategy=strategies.Scaffold(),
            test_data=None,
            rounds=rounds,
            run_dir=tmp_path,
        )

    federation(15).run()
    add, remove = lambda c: c.add_clients({"c": clients["c"]}), lambda c: c.remove_clients(["c"])
    result = steered(federation(45), add if change == "add" else remove)
    now = [pulls[name] for name in ("abc" if change == "add" else "ab")]
    optimum = sum(target * x**2 for target, x in now) / sum(x**2 for _, x in now)
    assert result.weights["weight"].item() == pytest.approx(optimum, abs=1e-3)


@pytest.mark.parametrize("real_time", [False, True])
def test_fedbuff_drops_the_turn_of_a_client_that_leaves_and_takes_a_new_one_on(real_time):
    held = Held(2)

    async def main():
        strategy = strategies.FedBuff(buffer=1, real_time=real_time)
        federation = small.federation(held.trainer, strategy=strategy, rounds=20)
        async with federation.start() as run:
            await held.reached()
            first = await run.remove_clients(["c0", "c1"])
            added = await run.add_clients({"west": WEST})
            held.released.set()
            return first, added, await run.result()

    first, _, result = asyncio.run(main())
    later = {e.client for e in result.store.events(events.UpdateAccepted) if e.round >= first}
    assert "west" in later
    assert not later & {"c0", "c1"}
