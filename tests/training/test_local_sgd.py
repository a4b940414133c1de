import copy
import dataclasses
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidTask
from fedcore.training import LocalSGD, cnn, lenet, linear, mlp
from fedcore.weights import weights_sha256

CONTEXT = Context(client=0, round=1, rounds=1, seed=0, device=torch.device("cpu"))
GENERATOR = torch.Generator().manual_seed(0)
X = torch.rand(23, 1, 16, 16, generator=GENERATOR)
Y = torch.randint(3, (23,), generator=GENERATOR)


def built(make=mlp):
    torch.manual_seed(1)
    return make((1, 16, 16), 3)


def trained(task, data, model=None, config=None):
    model = built() if model is None else model
    torch.manual_seed(2)
    task.train(model, ClientData(train=data), config or {}, CONTEXT)
    return weights_sha256(model.state_dict())


@pytest.mark.parametrize("make", [linear, mlp, cnn, lenet])
@pytest.mark.parametrize("extra", [{}, {"momentum": 0.9, "weight_decay": 1e-3}])
def test_gives_the_bits_of_a_plain_loop(make, extra):
    model = built(make)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, **extra)
    losses = []
    for _ in range(2):
        for x, y in DataLoader(TensorDataset(X, Y), batch_size=10):
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses += [loss.item()] * len(y)

    task, ours = LocalSGD(lr=0.05, epochs=2, shuffle=False, **extra), built(make)
    result = task.train(ours, ClientData(train=TensorDataset(X, Y)), {}, CONTEXT)
    assert weights_sha256(ours.state_dict()) == weights_sha256(model.state_dict())
    assert result.loss == pytest.approx(sum(losses) / len(losses))


@pytest.mark.parametrize("extra", [{}, {"momentum": 0.9, "weight_decay": 1e-3}])
def test_optimizer_hooks_see_every_step_and_change_no_bit(extra):
    task, seen = LocalSGD(**extra), []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(type(optimizer))):
        hooked = trained(task, TensorDataset(X, Y))
    assert seen == [torch.optim.SGD] * 3
    assert hooked == trained(task, TensorDataset(X, Y))


def test_every_form_of_the_same_data_trains_alike():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    padded = TensorDataset(torch.cat([X[:2], X]), torch.cat([Y[:2], Y]))
    forms = [
        (X, Y),
        [X, Y],
        (X.numpy(), Y.numpy()),
        Subset(Subset(padded, range(1, 25)), [*range(1, 23), -1]),
        list(zip(X, Y.tolist(), strict=True)),
        [{"input": x, "label": y} for x, y in zip(X, Y, strict=True)],
        DataLoader(TensorDataset(X, Y), batch_size=10),
        Stream(),
    ]
    task = LocalSGD(shuffle=False)
    assert {trained(task, form) for form in forms} == {trained(task, TensorDataset(X, Y))}
    for unsized in (Stream(), (X, Y)):
        assert task.train(built(), ClientData(train=unsized), {"epochs": 2}, CONTEXT).examples == 23


def test_each_epoch_sees_every_row_once_in_a_new_order():
    seen = []
    model = nn.Linear(1, 1)
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    rows = torch.arange(23.0)[:, None]
    trained(LocalSGD(mse_loss, lr=0, epochs=2), TensorDataset(rows, rows), model)
    assert sorted(seen[:23]) == sorted(seen[23:]) == list(range(23))
    assert seen[:23] != seen[23:]


def test_steps_run_on_past_an_epoch_and_an_empty_client_ends():
    data = TensorDataset(X, Y)
    assert trained(LocalSGD(steps=6), data) == trained(LocalSGD(epochs=2), data)
    for empty in (TensorDataset(X[:0], Y[:0]), []):
        assert trained(LocalSGD(steps=6), empty) == weights_sha256(built().state_dict())


def test_ragged_targets_are_padded_so_that_they_do_not_count():
    class Tagger(nn.Module):
        def forward(self, tokens):
            return nn.functional.one_hot(tokens, 3).float().transpose(1, 2)

    examples = [([1, 2, 2], [1, 2, 0]), ([2], [2])]
    result = LocalSGD().test(Tagger(), ClientData(test=examples), "test", {}, CONTEXT)
    assert result.metrics == {"accuracy": 0.75}


def test_a_model_may_return_its_own_loss():
    class Scorer(nn.Sequential):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"logits": logits, "loss": cross_entropy(logits, labels)}

    examples = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    own = trained(LocalSGD(None, shuffle=False), examples, Scorer(*built()))
    assert own == trained(LocalSGD(shuffle=False), (X, Y))


def test_gradient_clipping_bounds_a_step():
    model = built()
    before = nn.utils.parameters_to_vector(copy.deepcopy(model).parameters())
    trained(LocalSGD(lr=1, steps=1, max_grad_norm=0.01), (X, Y), model)
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_the_tester_weighs_unequal_batches():
    task = LocalSGD(test_batch_size=10, metrics={"top": lambda out, _: out.amax(1).mean()})
    result = task.test(built(), ClientData(val=TensorDataset(X, Y)), "val", {}, CONTEXT)
    outputs = built()(X).detach()
    assert result.loss == pytest.approx(cross_entropy(outputs, Y).item())
    assert result.examples == 23
    assert result.metrics == pytest.approx(
        {
            "accuracy": (outputs.argmax(1) == Y).sum().item() / 23,
            "top": outputs.amax(1).mean().item(),
        }
    )


def test_regression_has_no_accuracy():
    data = ClientData(test=(X, torch.zeros(23, 3)))
    assert LocalSGD(mse_loss).test(built(), data, "test", {}, CONTEXT).metrics == {}


def test_config_overrides_the_settings():
    config = {"lr": 0.02, "epochs": 2.0}
    assert trained(LocalSGD(), (X, Y), config=config) == trained(
        LocalSGD(lr=0.02, epochs=2), (X, Y)
    )


def test_bad_settings_name_the_fix():
    with pytest.raises(InvalidTask, match="Did you mean 'epochs'"):
        LocalSGD().check(built(), {"epoch": 2})
    with pytest.raises(InvalidInput, match="lr must be a finite number at least 0, not -1"):
        LocalSGD().check(built(), {"lr": -1})
    with pytest.raises(InvalidInput, match=r"CrossEntropyLoss\(\)"):
        LocalSGD(nn.CrossEntropyLoss)
    with pytest.raises(InvalidInput, match="metrics must map names to functions"):
        LocalSGD(metrics=["f1"])
    with pytest.raises(InvalidTask, match="no targets"):
        trained(LocalSGD(), TensorDataset(X))
    with pytest.raises(InvalidInput, match="Use mlp or linear"):
        cnn((13,), 2)


@pytest.mark.parametrize(
    ("make", "size"), [(linear, 7_850), (mlp, 199_210), (cnn, 1_199_882), (lenet, 44_426)]
)
def test_the_models_have_their_published_sizes(make, size):
    assert sum(p.numel() for p in make((1, 28, 28), 10).parameters()) == size


def by_hand(make_optimizer, *, loss=cross_entropy, schedule=None, dtype=None, drop_last=False):
    model = built()
    optimizer = make_optimizer(model.parameters())
    scheduler = schedule and schedule(optimizer)
    scaler = torch.amp.GradScaler("cpu", 2.0**16, enabled=dtype is torch.float16)
    for x, y in DataLoader(TensorDataset(X, Y), batch_size=10, drop_last=drop_last):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                value = loss(model(x), y)
            scaler.scale(value).backward()
            return value

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()
        if scheduler:
            scheduler.step()
    return weights_sha256(model.state_dict())


SGD = partial(torch.optim.SGD, lr=0.1)
HALVING = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)


def weighted(*weights):
    return {"loss": nn.CrossEntropyLoss(torch.tensor(weights))}


@pytest.mark.parametrize(
    ("settings", "optimizer", "more"),
    [
        ({"optimizer": "adamw"}, torch.optim.AdamW, {}),
        (
            {"optimizer": torch.optim.AdamW, "lr": 0.01, "weight_decay": 0, "fused": True},
            partial(torch.optim.AdamW, lr=0.01, weight_decay=0),
            {},
        ),
        (
            {"optimizer": lambda p: torch.optim.Adam(p, 0.02)},
            partial(torch.optim.Adam, lr=0.02),
            {},
        ),
        (
            {"optimizer": partial(torch.optim.LBFGS, max_iter=2)},
            partial(torch.optim.LBFGS, max_iter=2),
            {},
        ),
        ({"schedule": HALVING}, SGD, {"schedule": HALVING}),
        ({"mixed_precision": "bf16"}, SGD, {"dtype": torch.bfloat16}),
        ({"mixed_precision": "fp16"}, SGD, {"dtype": torch.float16}),
        ({"class_weights": torch.tensor([1.0, 5, 2])}, SGD, weighted(1.0, 5, 2)),
        ({"class_weights": {1: 5}}, SGD, weighted(1.0, 5, 1)),
        ({"class_weights": "balanced"}, SGD, weighted(*(1 / n for n in Y.bincount().tolist()))),
        ({"drop_last": True}, SGD, {"drop_last": True}),
    ],
)
def test_each_setting_gives_the_bits_of_a_loop_by_hand(settings, optimizer, more):
    task, data = LocalSGD(shuffle=False, **settings), TensorDataset(X, Y)
    assert trained(task, data) == by_hand(optimizer, **more) != by_hand(SGD)
    grouped = task.train_together(built(), [ClientData(data)] * 20, range(20), {})
    assert (grouped == [None] * 20) == ("drop_last" not in settings)


@pytest.mark.parametrize(("name", "share"), [("linear", 1 / 3), ("cosine", 0.25)])
def test_a_named_schedule_falls_over_the_rounds(name, share):
    model, expected = built(), built()
    third = dataclasses.replace(CONTEXT, round=3, rounds=3)
    LocalSGD(schedule=name, shuffle=False).train(model, ClientData((X, Y)), {}, third)
    trained(LocalSGD(lr=0.1 * share, shuffle=False), (X, Y), expected)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    with pytest.raises(InvalidTask, match="Set rounds="):
        endless = dataclasses.replace(CONTEXT, rounds=2**62)
        LocalSGD(schedule=name).train(model, ClientData((X, Y)), {}, endless)


def test_an_overflow_in_fp16_loses_no_step():
    def steep(outputs, targets):
        return 1000 * cross_entropy(outputs, targets)

    half, full = built(linear), built(linear)
    trained(LocalSGD(steep, lr=1e-4, steps=1, mixed_precision="fp16"), (X, Y), half)
    trained(LocalSGD(steep, lr=1e-4, steps=1), (X, Y), full)
    assert (full[-1].weight - built(linear)[-1].weight).abs().max() > 1e-3
    torch.testing.assert_close(half.state_dict(), full.state_dict(), atol=1e-4, rtol=0)


def test_drop_last_cuts_every_form_of_data_and_weighs_what_is_left():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    task = LocalSGD(shuffle=False, drop_last=True, epochs=2)
    expected = trained(LocalSGD(shuffle=False, epochs=2), (X[:20], Y[:20]))
    for form in [(X, Y), Stream(), DataLoader(TensorDataset(X, Y), 10), DataLoader(Stream(), 10)]:
        assert trained(task, form) == expected
        assert task.train(built(), ClientData(form), {}, CONTEXT).examples == 20
    assert task.train(built(), ClientData((X[:9], Y[:9])), {}, CONTEXT).examples == 0
    with pytest.raises(InvalidInput, match="ready batches"):
        trained(task, [(X[:10], Y[:10]), (X[10:], Y[10:])])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamv"}, "Did you mean"),
        ({"optimizer": SGD(built().parameters())}, "pass a class"),
        ({"optimizer": "Adam", "momentum": 0.9}, "momentum.*Leave out"),
        ({"schedule": "cosin"}, '"cosine", "linear"'),
        ({"schedule": torch.optim.lr_scheduler.StepLR}, "step_size"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau}, r"schedules\.Plateau"),
        ({"mixed_precision": True}, '"bf16" or "fp16"'),
        ({"class_weights": [1, -1, 1]}, "above 0"),
        ({"class_weights": [1, 2]}, "for 2 classes, but the model scores 3"),
        ({"class_weights": "balanced", "loss": mse_loss}, "needs the default loss"),
    ],
)
def test_a_setting_that_cannot_take_effect_says_so(settings, message):
    with pytest.raises((InvalidInput, InvalidTask), match=message):
        trained(LocalSGD(**settings), (X, Y))
