"""ExampleDP's steps: against Opacus's optimizer, and against loops that would get around them."""

import copy
from itertools import chain

import pytest
import torch
from opacus import GradSampleModule
from opacus.layers import DPLSTM
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from fedcore import ClientData, Federation, FLTask, events, executors, open_run, strategies
from fedcore.errors import AllClientsFailed, InvalidInput, UnsoundMix
from fedcore.privacy import CentralDP, ExampleDP, SecureAggregation
from fedcore.training import LocalSGD
from tests.privacy.federations import KEY

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()


X = seeded(lambda: torch.randn(16, 4))
Y = (X[:, 0] > 0).long()
ROWS = TensorDataset(X, Y)


def dense():
    return seeded(lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2)))


def dp(noise_multiplier=0, clip=0.3, **settings):
    return ExampleDP(noise_multiplier=noise_multiplier, delta=1e-5, clip=clip, **settings)


def federation(task, privacy, rows=ROWS, model=None, batch_size=16, **settings):
    return Federation(
        **{
            "task": FLTask(task) if callable(task) else task,
            "model": dense() if model is None else model,
            "clients": {"a": ClientData(train=rows, batch_size=batch_size)},
            "rounds": 1,
            "privacy": privacy,
            "executor": executors.InProcess(),
        }
        | settings
    )


def flat(model):
    return torch.cat([parameter.detach().ravel() for parameter in model.parameters()])


def trained(*args, **settings):
    return flat(federation(*args, **settings).run().model)


def loop(loss=cross_entropy, epochs=1, after=lambda model: None):
    def train(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
        after(model)

    return train


def row_by_row(model, rows, loss=cross_entropy, clip=0.3):
    """One step at rate 0.5, with a backward pass for each row."""
    total = 0
    for x, y in rows:
        parts = torch.autograd.grad(loss(model(x[None]), y[None]), list(model.parameters()))
        gradient = torch.cat([part.ravel() for part in parts])
        total += gradient * min(1, clip / gradient.norm())
    return flat(model) - 0.5 * total / len(rows)


@pytest.mark.parametrize("own_loop", [False, True])
def test_without_noise_it_takes_the_steps_of_opacuss_optimizer(own_loop):
    wrapped = GradSampleModule(dense())
    optimizer = DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), 0.5),
        noise_multiplier=0,
        max_grad_norm=0.3,
        expected_batch_size=16,
    )
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(wrapped(X), Y).backward()
        optimizer.step()
    task = loop(epochs=3) if own_loop else LocalSGD(lr=0.5, epochs=3, batch_size=16, fast=True)
    result = federation(task, dp(epochs=3 if own_loop else None)).run()
    assert torch.allclose(flat(result.model), flat(wrapped), atol=1e-5)
    assert not result.warnings


class Gated(nn.Module):
    """Opacus has no formula for it."""

    def __init__(self):
        super().__init__()
        self.gate, self.inner = nn.Parameter(torch.ones(4)), nn.Linear(4, 2)

    def forward(self, x):
        return self.inner(x * self.gate.sigmoid())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = DPLSTM(2, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 2))[0][:, -1]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 3)

    def forward(self, x):
        return self.tags(self.words(x)).relu_().transpose(1, 2)


def twice():
    return nn.Sequential(shared := nn.Linear(4, 4), nn.ReLU(inplace=True), nn.LayerNorm(4), shared)


def channels_last():
    layers = (nn.Conv2d(1, 3, 2, padding=1), nn.Conv2d(3, 2, 2), nn.Flatten())
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("build", [Gated, Recurrent, twice, channels_last])
def test_each_rows_gradient_is_clipped_alone(build):
    result = federation(loop(), dp(), model=(model := seeded(build))).run()
    assert torch.allclose(flat(result.model), row_by_row(model, ROWS), atol=1e-5)
    assert not result.warnings


def test_a_row_with_few_targets_does_not_rescale_the_others():
    words = seeded(lambda: torch.randint(1, 6, (16, 5)))
    words[::2, 2:] = 0
    rows, model = TensorDataset(words, (words % 3).masked_fill(words == 0, -100)), seeded(Tagger)
    found = trained(loop(), dp(clip=1), rows, model)
    assert torch.allclose(found, row_by_row(model, rows, clip=1), atol=1e-5)


def test_class_weights_are_relative_to_their_own_mean_and_not_to_the_batchs():
    found = trained(LocalSGD(lr=0.5, batch_size=16, class_weights=[1, 9]), dp(clip=1))
    weighted = row_by_row(dense(), ROWS, lambda s, y: cross_entropy(s, y) * (0.2, 1.8)[y], clip=1)
    assert torch.allclose(found, weighted, atol=1e-5)


def test_a_row_of_nan_counts_as_zero_and_costs_no_update():
    rows = TensorDataset(torch.cat([X[:15], X[:1] * torch.nan]), Y)
    result = federation(loop(), dp(), rows).run()
    moved = (row_by_row(dense(), TensorDataset(X[:15], Y[:15])) - flat(dense())) * 15 / 16
    assert torch.allclose(flat(result.model), flat(dense()) + moved, atol=1e-5)
    assert [each.code for each in result.warnings] == ["row-not-finite"]


def test_fedprox_acts_on_the_private_gradient():
    once = trained(LocalSGD(lr=0.5, batch_size=16), dp()) - flat(dense())
    task = LocalSGD(lr=0.5, batch_size=16, epochs=2)
    pulled = trained(task, dp(), strategy=strategies.FedProx(0.4)) - trained(task, dp())
    assert torch.allclose(pulled, -0.5 * 0.4 * once, atol=1e-6)


def test_every_step_is_noised_even_on_an_empty_batch_or_an_unused_layer():
    model = dense()
    model[0].unused = nn.Linear(200, 200)
    result = federation(loop(epochs=2), dp(2, epochs=2, key=KEY), model=model, batch_size=1).run()
    noise = flat(result.model[0].unused) - flat(model[0].unused)
    assert noise.std().item() == pytest.approx(0.5 * 2 * 0.3 * 32**0.5, rel=0.02)


def batches_of(privacy, rows, **settings):
    batches = []

    def loss(scores, y):
        batches.append(y.tolist())
        return scores.mean()

    federation(loop(loss), privacy, rows, **settings).run()
    return batches


def test_each_row_is_drawn_by_its_own_coin():
    rows = TensorDataset(torch.zeros(200, 4), torch.arange(200))
    batches = batches_of(dp(steps=300, key=KEY), rows, batch_size=50)
    sizes = torch.tensor([len(batch) for batch in batches]).double()
    assert sizes.mean().item() == pytest.approx(50, rel=0.03)
    assert sizes.var().item() == pytest.approx(200 * 0.25 * 0.75, rel=0.25)
    counts = torch.tensor([*chain(*batches)]).bincount().double()
    assert counts.var().item() == pytest.approx(300 * 0.25 * 0.75, rel=0.3)


def test_a_loader_keeps_its_rows_and_its_batch_size():
    rows = TensorDataset(torch.zeros(200, 4), torch.arange(200))
    loader = DataLoader(rows, 25, sampler=SubsetRandomSampler(range(100, 200)))
    batches = batches_of(dp(), loader)
    assert len(batches) == 4
    assert min(chain(*batches)) >= 100


def test_only_a_key_repeats_the_batches_the_dropout_and_the_noise():
    dropping = nn.Sequential(nn.Dropout(), dense())
    for noise, settings in [(0, {"batch_size": 4}), (0, {"model": dropping}), (1, {})]:
        keyed, again, fresh, other = (
            trained(loop(), dp(noise, key=key), **settings) for key in (KEY, KEY, None, None)
        )
        assert torch.equal(keyed, again)
        assert not torch.allclose(fresh, other, atol=1e-6)


def test_no_loss_or_count_is_reported():
    clients = {"a": ClientData(train=ROWS, test=ROWS)}
    store = federation(LocalSGD(), dp(1), clients=clients).run().store
    assert {each.name for each in store.events(events.MetricRecorded)} == {"epsilon"}
    assert store.last(events.UpdateAccepted).examples == 1


def test_it_composes_with_secure_aggregation():
    settings = {"clients": dict.fromkeys("abc", ClientData(train=ROWS, batch_size=16))}
    masked = trained(loop(), [dp(), SecureAggregation()], **settings)
    assert torch.allclose(masked, row_by_row(dense(), ROWS), atol=1e-4)


def own_batches(model, dataset):
    loop()(model, DataLoader(dataset.dataset if isinstance(dataset, DataLoader) else dataset, 4))


def by_hand(model, loader):
    for x, y in loader:
        gradients = torch.autograd.grad(cross_entropy(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        torch.optim.SGD(model.parameters(), 0.5).step()


def copying(model, loader):
    loop()(twin := copy.deepcopy(model), loader)
    model.load_state_dict(twin.state_dict())


def scaling(model, loader):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("cpu")
    for x, y in loader:
        scaler.scale(cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)


def normalizing(scores, y):
    return cross_entropy(nn.functional.batch_norm(scores, None, None, training=True), y)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (own_batches, "must loop over the DataLoader that it is given"),
        (lambda model, data: data.tensors, "gets a DataLoader in place of its data"),
        (scaling, "GradScaler"),
        (by_hand, "paid for 1 steps in this turn, and the trainer took 0"),
        (loop(epochs=2), r"takes more.*ExampleDP\(epochs="),
        (loop(after=lambda model: model[2].bias.data.add_(Y.float().mean())), "changed '2.bias'"),
        (loop(nn.CrossEntropyLoss(reduction="sum")), "this one is a sum"),
        (loop(lambda scores, y: scores.square().sum()), "this one is a sum"),
        (loop(lambda scores, y: cross_entropy(scores[:5], y[:5])), "ignore_index"),
        (loop(normalizing), "BatchNorm in training mode"),
        (copying, "given model|changed '0.weight'"),
    ],
)
def test_a_loop_that_would_get_around_the_noise_is_refused(train, message):
    with pytest.raises(AllClientsFailed, match=message):
        federation(train, dp(1)).run()


def test_a_layer_whose_first_axis_is_not_the_rows_is_refused():
    model = nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (-1, 2)), nn.Linear(2, 1))
    with pytest.raises(
        AllClientsFailed, match="cannot tell the rows apart in the Linear layer '2'"
    ):
        federation(loop(lambda scores, y: scores.mean()), dp(), model=model).run()


def test_a_penalty_in_the_loss_is_reported_as_dropped():
    def train(model, loader):
        loop(lambda scores, y: cross_entropy(scores, y) + model[0].weight.norm())(model, loader)

    assert [each.code for each in federation(train, dp()).run().warnings] == ["gradient-dropped"]


@pytest.mark.parametrize(
    "rows",
    [[(X, Y)], iter(ROWS), DataLoader(ROWS, 4, sampler=WeightedRandomSampler([1] * 16, 16))],
)
def test_data_that_cannot_be_sampled_is_refused_at_no_cost(rows, tmp_path):

    with pytest.raises(AllClientsFailed, match="Give the client a"):
        federation(loop(), dp(1), rows, run_dir=tmp_path).run()
    assert open_run(tmp_path).last(events.PrivacySpent) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": nn.Sequential(nn.BatchNorm1d(4, affine=False), dense())}, "GroupNorm"),
        ({"model": nn.LSTM(2, 2)}, "ModuleValidator.fix"),
        ({"task": LocalSGD(class_weights="balanced")}, "balanced"),
        ({"strategy": strategies.QFedAvg(1, 0.1)}, "more than their update"),
        ({"privacy": [dp(), CentralDP(epsilon=1, delta=1e-5, clip=1)]}, "one budget"),
    ],
)
def test_unsound_mixes_are_refused_when_the_federation_is_built(settings, message):
    with pytest.raises(UnsoundMix, match=message):
        federation(**{"task": LocalSGD(), "privacy": dp()} | settings)


def test_epochs_that_localsgd_would_ignore_are_refused():
    with pytest.raises(InvalidInput, match="Set them there"):
        federation(LocalSGD(), dp(epochs=2))
