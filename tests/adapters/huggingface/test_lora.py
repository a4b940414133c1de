import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedcore import ClientData, Context, FedcoreError, TrainResult, events, federate
from fedcore.strategies import FedAvgM
from fedcore_adapters.huggingface import FedLoRA
from fedcore_adapters.huggingface.lora import refactor

from . import tiny


def products(model):
    """The change that PEFT itself would merge into each adapted layer."""
    layers = [m for m in model.modules() if hasattr(m, "get_delta_weight")]
    return [layer.get_delta_weight("default").detach().flatten(1) for layer in layers]


def recording(seen):
    @federate.trainer.huggingface
    def train(model: PeftModel, data: Dataset) -> TrainResult:
        result = tiny.with_loop(model, data, steps=4)
        seen.append(products(model))
        return result

    return train


@pytest.mark.parametrize(("mode", "expected"), [("average", 0), ("svd", 1)])
def test_opposite_factors_with_the_same_product(mode, expected):
    @federate.trainer.huggingface
    def train(model: PeftModel, data: Dataset, context: Context) -> TrainResult:
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            nn.init.constant_(parameter, context.client)
        return TrainResult()

    config = LoraConfig(r=1, lora_alpha=1, target_modules=["0"])
    model = get_peft_model(nn.Sequential(nn.Linear(1, 1)), config)
    clients = {sign: ClientData(train=tiny.text(0)) for sign in (1, -1)}
    result = tiny.run(model, train, clients=clients, rounds=1, strategy=FedLoRA(mode))
    assert products(result.model)[0].item() == pytest.approx(expected, abs=1e-6)


def test_frozen_a_is_exact_and_sends_only_b():
    model, seen = tiny.adapted(target_modules=["q_proj", "embed_tokens"]), []
    result = tiny.run(model, recording(seen), strategy=FedLoRA("frozen_a"))
    for merged, first, second in zip(products(result.model), *seen[-2:], strict=True):
        assert merged.any()
        torch.testing.assert_close(merged, (8 * first + 12 * second) / 20)
    sizes = {event.bytes for event in result.store.events(events.UpdateAccepted)}
    assert sizes == {4 * 2 * (16 + 32)}


def test_frozen_a_rejects_a_trainer_that_thaws_it():
    @federate.trainer.huggingface
    def train(model: PeftModel, data: Dataset) -> TrainResult:
        model.set_adapter("default")
        return tiny.with_loop(model, data)

    result = tiny.run(tiny.adapted(), train, rounds=1, strategy=FedLoRA("frozen_a"), rejected=2)
    assert all("holds fixed" in e.reason for e in result.store.events(events.UpdateRejected))


def test_svd_gives_the_best_approximation_and_reports_what_is_lost():
    model, seen = tiny.adapted(target_modules=["q_proj", "up_proj", "embed_tokens"]), []
    result = tiny.run(model, recording(seen), strategy=FedLoRA("svd"))
    lost = whole = 0
    for merged, first, second in zip(products(result.model), *seen[-2:], strict=True):
        mean = (8 * first + 12 * second) / 20
        u, s, vh = torch.linalg.svd(mean)
        torch.testing.assert_close(merged, u[:, :2] * s[:2] @ vh[:2])
        lost, whole = lost + (mean - merged).square().sum(), whole + mean.square().sum()
    reported = result.store.find_metric("lora_truncation_error", 2, split="train")
    assert reported == pytest.approx(float(lost / whole) ** 0.5, rel=1e-3)
    assert reported > 0.01


def test_svd_averages_the_other_tensors_and_learns_with_server_momentum():
    model = tiny.adapted(tiny.llama(torch.bfloat16), modules_to_save=["norm"], use_dora=True)
    plain, refactored = (tiny.run(model, rounds=1, strategy=FedLoRA(m)) for m in ("average", "svd"))
    others = [name for name in plain.weights if "lora_A" not in name and "lora_B" not in name]
    assert len(others) >= 3
    for name in others:
        torch.testing.assert_close(refactored.weights[name], plain.weights[name])
    result = tiny.run(model, rounds=6, strategy=FedLoRA("svd") | FedAvgM(momentum=0.5))
    losses = list(result.store.series("loss", split="train").values())
    assert losses == sorted(losses, reverse=True)


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6), st.integers(1, 6), st.booleans())
def test_refactoring_any_shape_leaves_just_the_smallest_singular_values(n, rank, m, k, untrained):
    draw = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    a, b = torch.randn(n, rank, k, **draw), torch.randn(n, m, rank, **draw) * (not untrained)
    shares = torch.rand(n, **draw).softmax(0)
    (new_a, new_b), _ = refactor(a, b, shares)
    mean = torch.einsum("n,nmr,nrk->mk", shares, b, a)
    assert (new_a.shape, new_b.shape) == (a.shape[1:], b.shape[1:])
    best = torch.linalg.svdvals(mean)[rank:].norm()
    assert (mean - new_b @ new_a).norm() == pytest.approx(best.item(), abs=1e-9)
    assert new_a.norm() > 0.1 * a[0].norm()  # Or B could never learn.


def test_refactoring_never_forms_a_full_matrix():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            for result in results if isinstance(results, tuple) else [results]:
                self.size = max(self.size, torch.as_tensor(result).numel())
            return results

    with Largest() as largest:
        refactor(torch.randn(3, 4, 1000), torch.randn(3, 1000, 4), torch.full((3,), 1 / 3))
    assert largest.size == 3 * 4 * 1000


def test_bad_settings_are_refused():
    with pytest.raises(FedcoreError, match="no mode 'exact'"):
        FedLoRA("exact")
    with pytest.raises(FedcoreError, match="no trainable LoRA"):
        tiny.run(tiny.llama(), strategy=FedLoRA("svd"))
