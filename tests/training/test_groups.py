import math
import os
import random
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, compression, events, executors, privacy, strategies
from fedcore.training import LocalSGD, mlp
from fedcore.training.groups import factored, rule
from fedcore.weights import torch_private
from tests import small
from tests.training.group_models import Residual, random_case


def methods(result):
    return " | ".join(each.method for each in result.store.events(events.MethodChosen))


def both(model, clients, task=None, tolerance=None, **settings):
    """The fast run, once it is seen to equal the plain one."""
    settings = {"model": model, "clients": clients, "rounds": 2, "test_data": None} | settings
    plain, fast = (
        small.federation(task=LocalSGD(fast=fast, **task or {}), **settings).run()
        for fast in (False, True)
    )
    torch.testing.assert_close(fast.weights, plain.weights, rtol=tolerance, atol=tolerance)
    assert fast.metrics.get("train") == pytest.approx(plain.metrics.get("train"), rel=1e-5)
    for kind in (events.UpdateAccepted, events.UpdateRejected, events.ClientFailed):
        told = [[(e.round, e.client) for e in run.store.events(kind)] for run in (plain, fast)]
        assert told[0] == told[1]
    assert small.codes(fast) == small.codes(plain)
    return fast


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()


def own():
    return seeded(lambda: nn.Sequential(nn.Linear(4, 200), Residual(200), nn.Linear(200, 2)))


def unequal(count=24):
    return {n: ClientData(small.rows(15 + 7 * n % 20, n)) for n in range(count)}


@pytest.mark.parametrize("seed", range(40))
def test_groups_take_the_steps_that_each_client_would_alone(monkeypatch, seed):
    """The rule is overruled, so that every model meets both factors and copies."""
    model, clients, task = random_case(seed)
    rng = random.Random(seed)

    def choices(rows, given):
        yield rule.Choice(list(rows), [n for n in given.usage.factorable if rng.random() < 0.75])

    monkeypatch.setattr(rule, "choices", choices)
    strategy = rng.choice([None, None, strategies.FedProx(0.5), strategies.Median()])
    fast = both(model, clients, task, 1e-9, strategy=strategy, block_size=len(clients))
    assert "one by one" not in methods(fast)


def test_one_switch_is_enough_and_the_choice_is_logged():
    told = methods(both(own(), unequal()))
    assert "in groups, with factors for 1.up.weight, 1.down.weight and copies of the rest" in told


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": strategies.FedProx(1.0), "compression": compression.Half()},
        {"strategy": strategies.FedAdam()},
        {"privacy": privacy.CentralDP(noise_multiplier=1e-5, delta=1e-5, clip=0.3, key=bytes(32))},
    ],
)
def test_stages_get_each_clients_own_update(monkeypatch, settings):
    trained, train = [], LocalSGD.train
    monkeypatch.setattr(LocalSGD, "train", lambda t, *a: trained.append(t.fast) or train(t, *a))
    both(own(), unequal(), tolerance=1e-4, block_size=12, **settings)
    assert set(trained) == {False}


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class DrawingInPython(nn.Linear):
    def forward(self, x):
        return super().forward(x * random.random())


@pytest.mark.parametrize(
    ("build", "task", "settings", "reason"),
    [
        (lambda: Branching(4, 2), {}, {}, "vmap cannot run the model"),
        (lambda: Counting(4, 2), {}, {}, "changes its 'calls'"),
        (lambda: DrawingInPython(4, 2), {}, {}, "Python's or NumPy's generator"),
        (own, {"optimizer": "adagrad", "lr": 0.001}, {}, "optimizer is set"),
        (own, {"max_grad_norm": 0.1}, {}, "max_grad_norm is set"),
        (own, {}, {"strategy": strategies.Scaffold()}, "acts on each client's training"),
        (own, {}, {"client_timeout": 60}, "client_timeout"),
        (own, {}, {"block_size": 1}, "so few clients"),
    ],
)
def test_what_cannot_share_a_computation_trains_alone_and_says_why(build, task, settings, reason):
    told = methods(both(seeded(build), unequal(8), task, **{"block_size": 8} | settings))
    assert reason in told
    assert "in groups" not in told


def test_a_torch_without_the_private_names_trains_alone(monkeypatch):
    monkeypatch.setattr(torch_private, "LEAVES_VMAP", False)
    assert "release of torch" in methods(both(own(), unequal(4)))


def test_a_group_that_would_take_too_much_memory_is_split(monkeypatch):
    sizes, choices = [], rule.choices
    monkeypatch.setattr(rule, "MOST_BYTES", 8 << 20)
    monkeypatch.setattr(
        rule, "choices", lambda *a: (sizes.append(len(c.places)) or c for c in choices(*a))
    )
    assert "in groups" in methods(both(own(), unequal(), block_size=24))
    assert max(sizes) <= 12


@pytest.mark.parametrize(
    ("x", "y", "kind"),
    [(math.nan, 0, events.UpdateRejected), (0.0, 99, events.ClientFailed)],
)
def test_a_bad_client_costs_one_update_and_the_log_replays(tmp_path, x, y, kind):
    bad = ClientData(TensorDataset(torch.full((20, 4), x), torch.full((20,), y)))
    clients = unequal() | {3: bad}
    fast = both(own(), clients)
    assert {event.client for event in fast.store.events(kind)} == {3}
    assert "in groups" in methods(fast)
    stored = small.federation(
        task=LocalSGD(fast=True), model=own(), clients=clients, rounds=2, run_dir=tmp_path
    )
    assert stored.run().weights_sha256 == fast.weights_sha256
    assert stored.replay().first_difference is None


def test_a_rate_of_zero_is_reported():
    assert small.codes(both(own(), unequal(), {"lr": 0.0})) == ["zero-update"]


def test_the_bytes_depend_neither_on_the_workers_nor_on_crashes(tmp_path):
    host, died = os.getpid(), tmp_path / "died"

    def loss(outputs, targets):
        """A worker dies once, in the middle of a group: a trial's batches have 7 rows or 3."""
        if os.getpid() != host and len(targets) == 10 and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.cross_entropy(outputs, targets)

    def run(rounds=3, **settings):
        task = LocalSGD(loss, fast=True, momentum=0.5)
        fixed = {"task": task, "model": own(), "clients": unequal(40), "cohort": 24}
        return small.federation(**fixed, rounds=rounds, **settings).run()

    whole = run()
    run(1, run_dir=tmp_path / "run")
    resumed = run(run_dir=tmp_path / "run", executor=executors.Processes(2))
    assert died.exists()
    assert "in groups" in methods(whole)
    assert (resumed.weights_sha256, methods(resumed)) == (whole.weights_sha256, methods(whole))


def test_a_client_that_always_ends_its_groups_worker_is_found():
    def loss(outputs, targets):
        if len(targets) == 9:
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.cross_entropy(outputs, targets)

    clients = {n: ClientData(small.rows(29 if n == 5 else 30, n)) for n in range(24)}
    settings = {"model": own(), "clients": clients, "rounds": 1, "test_data": None}
    task, workers = LocalSGD(loss, fast=True), executors.Processes(1)
    result = small.federation(task=task, executor=workers, **settings).run()
    assert [each.client for each in result.store.events(events.ClientFailed)] == [5]
    assert "one by one" not in methods(result)


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


@pytest.mark.parametrize(("layer", "allowed"), [(nn.Conv2d, True), (Viewing, False)])
def test_convolutions_are_channels_last_where_the_model_allows_it(monkeypatch, layer, allowed):
    model = seeded(lambda: nn.Sequential(layer(2, 3, 3), nn.Flatten(), nn.Linear(12, 2)))
    rows = seeded(lambda: TensorDataset(torch.randn(20, 2, 4, 4), torch.arange(20) % 2))
    layouts, convolve = [], nn.Conv2d._conv_forward

    def watched(self, x, weight, bias):
        layouts.append(weight.is_contiguous())
        return convolve(self, x, weight, bias)

    monkeypatch.setattr(nn.Conv2d, "_conv_forward", watched)
    assert "convolutions" in methods(both(model, {0: ClientData(rows)}))
    assert layouts[-1] != allowed


class Together(LocalSGD, frozen=True):
    """A task with its own `train_together`."""

    def train_together(self, model, clients, seeds, config):
        found = super().train_together(model, clients, seeds, config)
        assert None not in found
        return [(result, {n: t * 0 + 1 for n, t in weights.items()}) for result, weights in found]


def test_together_and_train_together_keep_working():
    settings = {"model": seeded(lambda: mlp((4,), 2)), "clients": unequal(), "rounds": 1}
    plain, grouped, overridden = (
        small.federation(task=task, **settings).run()
        for task in (LocalSGD(), LocalSGD(together=24), Together(together=24))
    )
    torch.testing.assert_close(grouped.weights, plain.weights)
    assert "in groups" in methods(grouped)
    for tensor in overridden.weights.values():
        torch.testing.assert_close(tensor, torch.ones_like(tensor))


def test_both_libraries_of_large_products_agree(monkeypatch):
    monkeypatch.setattr(factored, "_is_amd", lambda: True)
    monkeypatch.setattr(factored, "_LARGE_PRODUCT", 0)
    assert "factors for" in methods(both(own(), unequal()))
