"""Any past round can be rebuilt, audited and gone on from, and the parent is never changed."""

import asyncio
import random
import sqlite3
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedcore import Context, TrainResult, errors, events, executors, federate, open_run, strategies
from fedcore.checkpointing import KeepEvery, KeepLastN
from fedcore.compression import TopK
from fedcore.privacy import CentralDP, LocalDP
from fedcore.schedules import Plateau
from fedcore.stores import committer, verify
from fedcore.training import LocalSGD
from tests import small
from tests.compatibility import programs
from tests.engine.test_steering import WEST, steered

ALGORITHMS = {name: make for name, make in programs.RUNS.items() if not name.endswith("-dp")} | {
    "trimmed mean": lambda: {"strategy": strategies.TrimmedMean(0.25)},
    "plateau": lambda: {"schedules": Plateau("server_lr", patience=0, threshold=1.0)},
    "blocks": lambda: {"block_size": 3},
}


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and "sqlite-" not in p.name}


def failing(client, after=0):
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        assert context.client != client or context.round <= after
        return programs.train(model, data, context)

    return type(programs.TASK).from_trainer_and_tester(train, programs.evaluate)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_for_every_algorithm_a_fork_is_the_run_that_might_have_been(name, tmp_path):
    def federation(**settings):
        return programs.federation(**ALGORITHMS[name]() | {"rounds": 7} | settings)

    parent = federation(run_dir=tmp_path / "parent", snapshots=KeepEvery(3))
    expected = parent.run()
    expected.store.close()
    before = contents(tmp_path / "parent")
    for at in (0, 3, 4):
        result = parent.fork(at, run_dir=tmp_path / f"at {at}").run()
        assert (result.weights_sha256, result.metrics) == (
            expected.weights_sha256,
            expected.metrics,
        )
    for at in (0, 2):
        clean = parent.fork(at, without=["north"]).run()
        assert clean.weights_sha256 == federation(task=failing("north", at)).run().weights_sha256
        assert clean.weights_sha256 != expected.weights_sha256
        assert "client-failed" not in small.codes(clean)
    assert parent.replay().first_difference is None
    assert contents(tmp_path / "parent") == before


def counting():
    rounds = set()
    return rounds, small.doing(lambda model, context: rounds.add(context.round))


def test_a_fork_replays_only_beyond_the_nearest_snapshot(tmp_path):
    rounds, trainer = counting()
    keeping = KeepEvery(4) | KeepLastN(3)
    parent = small.federation(
        trainer, rounds=12, run_dir=tmp_path / "a", snapshots=keeping, cohort=2
    )
    result = parent.run()
    assert result.store.snapshots() == [0, 4, 8, 10, 11, 12]
    assert verify(tmp_path / "a").problems == []
    for at, replayed in ((6, {5, 6}), (8, set()), (3, {1, 2, 3})):
        rounds.clear()
        fork = parent.fork(at, run_dir=tmp_path / str(at)).run()
        assert rounds == replayed | {*range(at + 1, 13)}
        assert fork.weights_sha256 == result.weights_sha256
    log = sqlite3.connect(tmp_path / "a" / "log.sqlite")
    assert log.execute("SELECT COUNT(*) FROM client_states").fetchone()[0] <= 4 + 4 + 4 + 2 + 2


def test_a_fork_has_its_settings_its_past_and_its_origin(tmp_path):
    parent = small.federation(rounds=5, run_dir=tmp_path / "a", config={"lr": 0.1}, strict=True)
    before = parent.run().store.series("loss")
    heard = []
    fork = parent.fork(2, run_dir=tmp_path / "b", config={"lr": 0.01}, subscribers=[heard.append])
    result = fork.run()
    planned = small.federation(rounds=5, config=lambda round: {"lr": 0.1 if round <= 2 else 0.01})
    assert result.store.series("loss") == planned.run().store.series("loss") != before
    origin = result.store.last(events.RunForked)
    assert (origin.round, origin.parent) == (2, str(tmp_path / "a"))
    assert [each.round for each in heard if isinstance(each, events.RoundCompleted)] == [3, 4, 5]
    assert fork.replay().rounds == range(3, 6)
    assert fork.replay().first_difference is None
    assert fork.fork(3).run().weights_sha256 == result.weights_sha256
    with pytest.raises(errors.InvalidInput, match="fork its parent"):
        fork.fork(1)

    further = parent.fork(2, run_dir=tmp_path / "b", config={"lr": 0.01}, rounds=6).run()
    assert (further.rounds, further.store.count(events.RunForked)) == (6, 1)
    with pytest.raises(errors.InvalidInput, match="holds another run"):
        parent.fork(2, run_dir=tmp_path / "b", server_lr=0.5)


def test_a_fork_can_change_the_algorithm_and_keeps_the_state_of_what_stays(tmp_path):
    parent = small.federation(
        strategy=strategies.FedAvgM(), compression=TopK(0.5), run_dir=tmp_path
    )
    expected = parent.run().weights_sha256
    idle = type("Idle", (strategies.strategy.Stage,), {})()
    shifted = strategies.Strategy(idle) | strategies.FedAvgM()
    assert parent.fork(1, strategy=shifted).run().weights_sha256 == expected
    assert parent.fork(1, server_lr=0.5).run().weights_sha256 != expected
    personal = parent.fork(3, strategy=strategies.FedPer(), compression=None, rounds=4).run()
    assert (personal.warnings, personal.store.client_state("c0")) == ((), {"visits": 4})


def test_a_fork_follows_the_commands_of_its_parent_unless_it_is_told_otherwise(tmp_path):
    small.federation(rounds=2, run_dir=tmp_path).run()
    parent = small.federation(rounds=2, run_dir=tmp_path)
    commands = (
        lambda c: c.configure(config={"lr": 0.3}, rounds=4),
        lambda c: c.add_clients({"west": WEST}),
    )
    expected = steered(parent, *commands).weights_sha256
    assert parent.fork(1).run().weights_sha256 == parent.fork(3).run().weights_sha256 == expected
    unsteered = parent.fork(1, config={"lr": 0.1}, clients=small.clients()).run()
    assert unsteered.weights_sha256 == small.federation(rounds=4).run().weights_sha256

    firsts = []
    steered(parent.fork(0), lambda controls: firsts.append(controls.configure(cohort=2)))
    assert firsts == [1]
    lost = small.federation(rounds=5, run_dir=tmp_path).fork(4, without=["west"]).run()
    assert (lost.rounds, lost.warnings) == (5, ())


def test_a_forks_own_task_is_not_overruled_by_its_parents_commands(tmp_path):
    def federation(task, **more):
        return small.federation(task=task, rounds=2, **more)

    parent = federation(LocalSGD(), run_dir=tmp_path)
    steered(parent, lambda controls: controls.configure(config={"lr": 0.3, "epochs": 2}))
    expected = federation(LocalSGD(lr=0.01, epochs=2)).run().weights_sha256
    assert parent.fork(0, task=LocalSGD(lr=0.01)).run().weights_sha256 == expected


def test_a_fork_takes_a_models_code_and_says_what_it_does_not_use(tmp_path):
    def without_dropout(seed):
        (model := small.net(seed))[3].p = 0.0
        return model

    (parent := small.federation(run_dir=tmp_path)).run()
    expected = small.federation(model=without_dropout(0)).run().weights_sha256
    for seed, codes in ((0, []), (1, ["fork-setting-unused"])):
        result = parent.fork(0, model=without_dropout(seed)).run()
        assert (result.weights_sha256, small.codes(result)) == (expected, codes)
    assert parent.fork(1, model=without_dropout(1)).run().warnings == ()
    (idle,) = parent.fork(3, config={"lr": 0.5}, without=["c0"]).run().warnings
    assert "no effect: config, without. Give it more rounds" in idle.message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"at": 4}, "rounds 0 to 3"),
        ({"at": 2, "rounds": 1}, "Pass 2 or more"),
        ({"at": 1, "server_lr": 0}, "server_lr"),
        ({"at": -1}, "at must be"),
        ({"at": 1, "without": "c0"}, "takes a list"),
        ({"at": 1, "without": ["c9"]}, "no client"),
        ({"at": 1, "cohrt": 2}, "Did you mean 'cohort'"),
        ({"at": 1, "model": nn.Linear(4, 2)}, "needs its parent's model"),
        ({"at": 1, "run_dir": "parent"}, "never changes its parent"),
        ({"at": 1, "run_dir": "other"}, "holds another run"),
        ({"at": 1, "privacy": LocalDP(epsilon=1, delta=1e-5, clip=1)}, "only epsilon may differ"),
    ],
)
def test_a_fork_that_cannot_be_made_is_refused_at_once(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small.federation(run_dir="other", rounds=1).run()
    (parent := small.federation(run_dir="parent")).run()
    with pytest.raises(errors.InvalidInput, match=words):
        parent.fork(**arguments)


def test_there_is_no_past_without_a_folder_or_of_another_federation(tmp_path):
    with pytest.raises(errors.InvalidInput, match="with run_dir="):
        small.federation().fork(0)
    with pytest.raises(errors.InvalidInput, match="Run it first"):
        small.federation(run_dir=tmp_path).replay()
    small.federation(run_dir=tmp_path).run()
    with pytest.raises(errors.RunMismatch, match="the seed"):
        small.federation(run_dir=tmp_path, seed=1).replay()


def test_a_fork_that_is_cut_short_as_it_copies_its_past_begins_again(tmp_path, monkeypatch):
    parent = small.federation(rounds=4, run_dir=tmp_path / "a")
    expected = parent.run()
    with monkeypatch.context() as patch:
        begin = committer.RoundCommitter.begin

        def fail(self, round, *more):
            assert self._root is None, "cut"
            begin(self, round, *more)

        patch.setattr(committer.RoundCommitter, "begin", fail)
        with pytest.raises(AssertionError, match="cut"):
            parent.fork(2, run_dir=tmp_path / "b").run()
    result = parent.fork(2, run_dir=tmp_path / "b").run()
    assert result.weights_sha256 == expected.weights_sha256
    assert result.store.table() == expected.store.table()


def test_leaving_the_block_stops_a_long_rebuild(tmp_path):
    rounds, rebuilding = [], threading.Event()

    def slow(model, context):
        rounds.append(context.round)
        if len(rounds) > 50:
            rebuilding.set()
            time.sleep(0.05)

    parent = small.federation(
        small.doing(slow), clients=small.clients(1), rounds=50, run_dir=tmp_path
    )
    parent.run()

    async def main():
        async def enter():
            async with parent.fork(45).start():
                pytest.fail("It is still rebuilding.")

        task = asyncio.create_task(enter())
        await asyncio.to_thread(rebuilding.wait)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert rounds[-1] < 45


def test_replay_names_the_round_in_which_a_trainer_was_not_deterministic(tmp_path):
    def wobble(model, context):
        if context.round >= 3:
            model[0].bias.data += random.SystemRandom().random() * 1e-3

    federation = small.federation(small.doing(wobble), rounds=7, run_dir=tmp_path)
    federation.run()
    found = federation.replay()
    assert (found.first_difference, found.rounds) == (3, range(1, 4))
    assert "not deterministic" in found.cause
    assert federation.fork(2, rounds=2).run().rounds == 2
    with pytest.raises(errors.RunMismatch, match=r"round 3 comes out differently.*\[0, 6, 7\]"):
        federation.fork(4).run()


def test_replay_begins_with_the_stored_weights_and_follows_chance_failures_and_extensions(tmp_path):
    outages = [2, 2, 3]

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        if outages[:1] == [context.round]:
            raise OSError(outages.pop(0))
        return small.train(model, data, context, lr=0.5 / context.rounds)

    for rounds in (3, 5):
        small.federation(train, rounds=rounds, run_dir=tmp_path, quorum=3).run()
    again = small.federation(train, rounds=5, run_dir=tmp_path, quorum=3, model=small.net(9))
    assert (outages, again.replay().first_difference) == ([], None)


@pytest.mark.parametrize("race", [{"over_select": 2, "cohort": 2}, {"round_deadline": 0.3}])
def test_a_race_is_replayed_from_the_logged_arrivals(race, tmp_path):
    def dawdle(model, context):
        time.sleep(0.6 * (context.client == "c0" and context.round == 2))
        time.sleep(0.02 * random.SystemRandom().random())

    settings = {"run_dir": tmp_path, **race}
    result = small.federation(
        small.doing(dawdle), executor=executors.Processes(2), **settings
    ).run()
    assert result.store.count(events.UpdateRejected)
    assert small.federation(**settings).replay().first_difference is None


@pytest.mark.parametrize("mechanism", [CentralDP, LocalDP])
def test_a_private_fork_inherits_all_that_is_spent_and_draws_new_noise(mechanism, tmp_path):
    def private(epsilon):
        return mechanism(epsilon=epsilon, noise_multiplier=2, delta=1e-5, clip=0.1, key="k" * 16)

    parent = small.federation(privacy=private(99), rounds=5, run_dir=tmp_path / "a")
    expected = parent.run()
    assert parent.replay().first_difference is None
    fork = parent.fork(2, run_dir=tmp_path / "b")
    result = fork.run()
    assert result.weights_sha256 != expected.weights_sha256
    assert result.store.series("loss")[2] == expected.store.series("loss")[2]
    eight = small.federation(privacy=private(99), rounds=8).run().store.last(events.PrivacySpent)
    assert result.store.last(events.PrivacySpent).epsilon == eight.epsilon
    assert fork.replay().first_difference is None

    spent = expected.store.last(events.PrivacySpent).epsilon
    poor = parent.fork(2, privacy=private(spent * 1.01)).run()
    assert (poor.rounds, "budget is spent" in poor.reason) == (2, True)
    with pytest.raises(errors.UnsoundMix, match="only epsilon may differ"):
        parent.fork(2, privacy=None)


def test_secret_noise_allows_a_fork_only_at_a_kept_round(tmp_path):
    secret = CentralDP(noise_multiplier=1, delta=1e-5, clip=0.1)
    parent = small.federation(
        task=LocalSGD(), privacy=secret, rounds=6, run_dir=tmp_path, checkpointing=KeepEvery(2)
    )
    store = parent.run().store
    with pytest.raises(errors.InvalidInput, match="noise of CentralDP was secret"):
        parent.replay()
    with pytest.raises(errors.InvalidInput, match=r"Fork at one of \[0, 2, 4, 5, 6\]"):
        parent.fork(3)
    torch.testing.assert_close(
        parent.fork(2, rounds=2).run().weights, store.load(2), rtol=0, atol=0
    )
    with open_run(tmp_path) as reopened:
        assert reopened.last(events.PrivacySpent).details["releases"] == 6
