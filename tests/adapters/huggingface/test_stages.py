import pytest
import torch
from datasets import Dataset
from transformers import PreTrainedModel, Trainer

from fedcore import FedcoreError, TrainResult, events, federate
from fedcore.strategies import FedAvg
from fedcore.weights import weights_sha256
from fedcore_adapters.huggingface import KeepOptimizer, LearningRateScope

from . import tiny


@federate.trainer.huggingface
def full_batches(model: PreTrainedModel, data: Dataset, steps: int = 2) -> TrainResult:
    args = tiny.arguments(max_steps=steps, per_device_train_batch_size=8, warmup_steps=2)
    return TrainResult(loss=Trainer(model, args, train_dataset=data).train().training_loss)


@pytest.mark.parametrize(
    ("scope", "expected"), [("round", [0, 0.5] * 3), ("run", [0, 0.5, 1, 0.75, 0.5, 0.25])]
)
def test_the_schedule_spans_its_scope(scope, expected):
    strategy = FedAvg() | LearningRateScope(scope)
    result = tiny.run(tiny.llama(), full_batches, sites=1, rounds=3, strategy=strategy)
    logged = result.store.events(events.MetricRecorded)
    assert [e.value / 0.01 for e in logged if e.name == "learning_rate"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("trainer", "scope"),
    [(tiny.with_loop, "round"), (full_batches, "run")],
    ids=["loop", "Trainer"],
)
def test_a_lone_client_that_keeps_its_optimizer_trains_as_if_never_interrupted(trainer, scope):
    def distance(strategy):
        weights = tiny.run(tiny.llama(), trainer, sites=1, rounds=3, strategy=strategy).weights
        return max((weights[name] - whole[name]).abs().max() for name in whole)

    whole = tiny.run(tiny.llama(), trainer, sites=1, rounds=1, config={"steps": 6}).weights
    strategy = FedAvg() | LearningRateScope(scope)
    assert distance(strategy | KeepOptimizer()) < 1e-4
    assert distance(strategy) > 1e-3


def test_kept_optimizers_survive_a_restart(tmp_path):
    def digest(**settings):
        strategy = FedAvg() | KeepOptimizer()
        result = tiny.run(tiny.llama(torch.bfloat16), strategy=strategy, **settings)
        return weights_sha256(result.weights)

    digest(rounds=1, run_dir=tmp_path / "run")
    assert digest(rounds=3, run_dir=tmp_path / "run") == digest(rounds=3)


def test_a_scope_that_cannot_apply_is_refused():
    with pytest.raises(FedcoreError, match='Use "round" or "run"'):
        LearningRateScope("epoch")
    with pytest.raises(FedcoreError, match="no schedule to stretch"):
        tiny.run(tiny.llama(), strategy=FedAvg() | LearningRateScope("run"))
