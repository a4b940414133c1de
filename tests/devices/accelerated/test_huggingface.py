from functools import cached_property

import pytest
import torch

from fedcore import TrainResult, federate
from tests import small
from tests.devices.accelerated import DEVICE, KIND, needs_two_cards

transformers = pytest.importorskip("transformers")
tiny = pytest.importorskip("tests.adapters.huggingface.tiny")


@pytest.fixture(autouse=True)
def treated_as_cuda(monkeypatch):
    """transformers does not know the fake device. On CUDA, it takes the first card like this."""
    if KIND == "fake":
        setup = transformers.TrainingArguments._setup_devices.func

        def on_the_first_card(arguments):
            setup(arguments)
            torch.fake.set_device(first := torch.device("fake:0"))
            return first

        (replaced := cached_property(on_the_first_card)).__set_name__(None, "_setup_devices")
        monkeypatch.setattr(transformers.TrainingArguments, "_setup_devices", replaced)


@pytest.mark.parametrize("hosts", [False, True], ids=["its own arguments", "the host's"])
def test_a_trainer_keeps_to_the_clients_card(hosts):
    given = tiny.arguments(use_cpu=True) if hosts else None
    before = tiny.adapted().state_dict()

    @federate.trainer.huggingface
    def train(model: torch.nn.Module, data: tiny.Dataset) -> TrainResult:
        trainer = transformers.Trainer(model, given or tiny.arguments(), train_dataset=data)
        loss = trainer.train().training_loss
        tensors = [*model.parameters(), torch.zeros(1, device=KIND)]
        assert {str(tensor.device) for tensor in tensors} == {DEVICE}
        return TrainResult(loss=loss)

    result = tiny.run(tiny.adapted(), train, sites=1, rounds=1, device=DEVICE)
    assert any(not torch.equal(before[name], each) for name, each in result.weights.items())
    assert small.codes(result) == ["device-overridden"] * hosts


@needs_two_cards
def test_a_model_with_a_device_map_trains_where_it_lies():
    from accelerate import dispatch_model

    @federate.trainer.huggingface
    def train(model: torch.nn.Module, data: tiny.Dataset) -> TrainResult:
        cards = [parameter.device.index for parameter in model.parameters()]
        trainer = transformers.Trainer(model, tiny.arguments(), train_dataset=data)
        loss = trainer.train().training_loss
        assert [parameter.device.index for parameter in model.parameters()] == cards
        assert set(cards) == {0, 1}
        return TrainResult(loss=loss)

    first, rest = ["model.embed_tokens", "model.rotary_emb"], ["model.layers", "model.norm"]
    places = dict.fromkeys(first, f"{KIND}:0") | dict.fromkeys([*rest, "lm_head"], f"{KIND}:1")
    model = tiny.adapted(dispatch_model(tiny.llama(tied=False), places))
    found = tiny.run(model, train, sites=1, rounds=1).weights
    expected = tiny.run(
        tiny.adapted(tiny.llama(tied=False)), tiny.with_trainer, sites=1, rounds=1, device=DEVICE
    ).weights
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
