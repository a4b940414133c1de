"""ExampleDP's accounts in a simulation, against Opacus's accountant."""

import multiprocessing
import os
import signal
from collections import Counter

import pytest
import torch
from msgspec import msgpack
from opacus.accountants import PRVAccountant
from torch.utils.data import TensorDataset

from fedcore import ClientData, Context, Federation, FLTask, events, executors
from fedcore.clients import LazyClients
from fedcore.errors import InvalidUpdate
from fedcore.privacy import ExampleDP, LocalDP
from fedcore.privacy.example.mechanism import AccountedDPSGD
from fedcore.training import LocalSGD
from tests.privacy.federations import KEY, epsilons
from tests.privacy.test_example import dense, flat, loop, seeded

DELTA = 1e-5


def rows(count):
    x = seeded(lambda: torch.randn(count, 4))
    return ClientData(train=TensorDataset(x, (x[:, 0] > 0).long()), batch_size=10)


def dp(**settings):
    return ExampleDP(delta=DELTA, clip=1, **settings)


def federation(privacy, **settings):
    defaults = {
        "task": LocalSGD(),
        "model": dense(),
        "clients": {"small": rows(20), "large": rows(80)},
        "rounds": 4,
        "executor": executors.InProcess(),
    }
    return Federation(privacy=privacy, **defaults | settings)


def by_opacus(*history):
    """Each is (noise, rate, steps). Opacus adds its error bound to its estimate."""
    accountant = PRVAccountant()
    accountant.history = list(history)
    return pytest.approx(accountant.get_epsilon(DELTA, eps_error=0.02), rel=0.02)


def killed(work):
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def then(after):
    """A task that trains, and then calls `after(context)`."""

    def train(model, loader, context: Context):
        loop()(model, loader)
        after(context)

    return FLTask(train)


def die_in(round):
    return then(lambda context: context.round == round and os.kill(os.getpid(), signal.SIGKILL))


def test_epsilon_is_opacuss_for_all_steps_taken_across_kills_and_rejections(tmp_path):
    taken = tmp_path / "turns"

    def run(dying=None):
        def after(context):
            with taken.open("a") as file:
                print(context.client, file=file)
            if (context.round, context.client) == (dying, "small"):
                os.kill(os.getpid(), signal.SIGKILL)
            if (context.round, context.client) == (3, "small"):
                raise InvalidUpdate("it is rolled back")

        settings = {"task": then(after), "rounds": 5, "run_dir": tmp_path / "run"}
        return federation(dp(noise_multiplier=1.5), **settings).run()

    federation(dp(noise_multiplier=1), rounds=1).run()  # So that no child has imports to make.
    killed(lambda: run(dying=2))
    killed(lambda: run(dying=4))
    result = run()
    turns = Counter(taken.read_text().split())
    assert (result.rounds, turns) == (5, {"small": 7, "large": 7})
    assert len(result.store.events(events.UpdateRejected)) == 1
    charge = result.store.last(events.PrivacySpent)
    assert charge.epsilon == by_opacus((1.5, 1 / 2, 2 * turns["small"]))
    assert charge.details["accounts"]["large"]["charges"] == [
        {"multiplier": 1.5, "rate": 1 / 8, "count": 8 * turns["large"]}
    ]


def test_a_batch_size_that_changes_is_accounted_as_it_was():
    sizes = {"config": lambda round: {"batch_size": 40 if round > 2 else 10}}
    result = federation(dp(noise_multiplier=2), clients={"a": rows(80)}, **sizes).run()
    assert epsilons(result)[-1] == by_opacus((2, 1 / 8, 16), (2, 1 / 2, 4))


def test_each_clients_noise_spends_its_budget_and_an_extension_adds_nothing(tmp_path):
    result = federation(dp(epsilon=3), run_dir=tmp_path).run()
    for account in result.store.last(events.PrivacySpent).details["accounts"].values():
        (charge,) = account["charges"]
        assert by_opacus((charge["multiplier"], charge["rate"], charge["count"])) == 3
    assert (result.reason, epsilons(result)[-1] <= 3) == ("completed", True)
    extended = federation(dp(epsilon=3), run_dir=tmp_path, rounds=1000).run()
    assert extended.rounds == 4
    assert "budget is spent" in extended.reason


def test_a_client_retires_and_the_run_goes_on_until_all_have():
    result = federation(dp(epsilon=2.6, noise_multiplier=2), rounds=None).run()
    turns = Counter(each.client for each in result.store.events(events.UpdateAccepted))
    assert 0 < turns["small"] < turns["large"] == result.rounds
    for name, steps in (("small", 2), ("large", 8)):
        spent, more = (by_opacus((2, 1 / steps, steps * (turns[name] + n))) for n in (0, 1))
        assert spent.expected <= 2.6 * 1.01 and more.expected > 2.6
    assert [each.code for each in result.warnings] == ["client-retired"]
    assert "budget is spent" in result.reason


def test_no_one_pays_for_rounds_below_the_quorum():
    result = federation(dp(epsilon=2.6, noise_multiplier=2), rounds=50, quorum=2).run()
    assert "only 1 of the clients" in result.reason
    assert not any(each.skipped for each in result.store.events(events.RoundCompleted))


def test_a_client_pays_only_for_the_turns_that_it_is_drawn_for():
    clients = LazyClients(6, lambda client: rows(20))
    result = federation(dp(noise_multiplier=2), clients=clients, cohort=2).run()
    turns = Counter(str(each.client) for each in result.store.events(events.UpdateAccepted))
    accounts = result.store.last(events.PrivacySpent).details["accounts"]
    assert {name: each["charges"][0]["count"] / 2 for name, each in accounts.items()} == turns


@pytest.mark.parametrize("kind", [ExampleDP, LocalDP])
def test_with_a_key_a_kill_changes_neither_the_bytes_nor_epsilon(kind, tmp_path):
    privacy = kind(epsilon=3, delta=DELTA, clip=1, key=KEY)
    calm = federation(privacy, task=die_in(None)).run()
    killed(lambda: federation(privacy, task=die_in(4), run_dir=tmp_path).run())
    again = federation(privacy, task=die_in(None), run_dir=tmp_path)
    resumed = again.run()
    assert torch.equal(flat(resumed.model), flat(calm.model))
    assert (resumed.rounds, epsilons(resumed)[-1]) == (4, epsilons(calm)[-1])
    assert again.replay().first_difference is None


def test_a_fork_has_only_what_its_parent_left(tmp_path):
    parent = federation(dp(epsilon=3, key=KEY), run_dir=tmp_path)
    parent.run()
    assert "budget is spent" in parent.fork(at=2).run().reason
    richer = parent.fork(at=2, privacy=dp(epsilon=8, key=KEY)).run()
    assert (richer.rounds, 3 < epsilons(richer)[-1] <= 8) == (4, True)


def test_a_budget_too_small_for_one_turn_ends_even_an_endless_run():
    result = federation(dp(epsilon=0.1, noise_multiplier=1), rounds=None).run()
    assert (result.rounds, epsilons(result)) == (1, [0])
    assert torch.equal(flat(result.model), flat(dense()))


@pytest.mark.parametrize("reply", [b"\xc1", msgpack.encode((float("nan"), 3))])
def test_an_unreadable_answer_costs_only_that_clients_turn(reply, monkeypatch):
    def answer(stage, message, workload):
        return reply if len(workload.data.train) == 20 else usual(stage, message, workload)

    usual = AccountedDPSGD.answer_from
    monkeypatch.setattr(AccountedDPSGD, "answer_from", answer)
    store = federation(dp(noise_multiplier=2), rounds=1).run().store
    assert [each.client for each in store.events(events.UpdateAccepted)] == ["large"]
