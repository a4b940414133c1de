"""Where the model, the batches and a client's state are, and what the host keeps."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedcore import ClientData, FLTask, compression, errors, executors, strategies
from fedcore.training import LocalSGD
from fedcore.weights import torch_private
from tests import small
from tests.devices.accelerated import CARDS, DEVICE, KIND, finished, needs_two_cards

EXECUTORS = [executors.InProcess(), executors.Processes(1)]


def name_of(executor):
    return type(executor).__name__


def run(trainer, **settings):
    settings = {"task": FLTask(trainer), "test_data": None, "rounds": 2} | settings
    return finished(small.federation(**settings))


def with_a_moving_average(model, loader, context):
    weight = model[0].weight.detach()
    context.state.setdefault("average", torch.zeros_like(weight)).lerp_(weight, 0.5)
    assert context.state.setdefault("turns", torch.zeros(())).add_(1).is_cpu
    plain = torch.zeros(1, device=context.device.type)
    assert weight.device == plain.device
    return small.sgd(model, [(x.to(plain.device), y.to(plain.device)) for x, y in loader], 0.1)


def test_state_stays_on_its_device_and_the_clients_card_is_current(device):
    assert run(with_a_moving_average, device=device).store.client_state("c0")["turns"] == 2


def test_workers_give_the_same_bytes_also_for_a_model_that_is_on_the_device():
    def digest(**settings):
        stages = {"strategy": strategies.FedAdam(), "compression": compression.Quantize()}
        return run(with_a_moving_average, **stages, **settings).weights_sha256

    expected = digest(device=DEVICE)
    assert digest(device=KIND, executor=executors.Processes(2)) == expected
    assert digest(model=small.net().to(DEVICE), executor=executors.Processes(1)) == expected


def test_a_run_resumes_to_the_same_bytes(tmp_path, device):
    def digest(rounds, **settings):
        settings |= {"task": LocalSGD(), "strategy": strategies.Scaffold(), "device": device}
        return finished(small.federation(rounds=rounds, **settings)).weights_sha256

    digest(1, run_dir=tmp_path)
    assert digest(2, run_dir=tmp_path) == digest(2)


def test_the_hosts_generators_and_current_card_are_left_alone():
    module = torch.get_device_module(KIND)

    def seen():
        return module.current_device(), [module.get_rng_state(n).tolist() for n in range(CARDS)]

    federation = small.federation(task=LocalSGD(), device=DEVICE)
    before = seen()
    finished(federation)
    assert seen() == before


def test_a_card_that_is_not_there_is_refused():
    with pytest.raises(errors.InvalidInput, match=f"torch sees {CARDS} of that kind"):
        small.federation(device=f"{KIND}:{CARDS}")


def test_batches_may_be_expanded_tensors(device):
    def collate(rows):
        return torch.stack([x for x, _ in rows]), torch.tensor(1).expand(len(rows))

    clients = {0: ClientData(DataLoader(small.rows(8), 4, collate_fn=collate))}
    finished(small.federation(task=LocalSGD(), clients=clients, device=device))


@needs_two_cards
@pytest.mark.parametrize("executor", EXECUTORS, ids=name_of)
def test_a_model_on_two_cards_stays_there(executor):
    def trainer(model, data, context):
        assert [layer.weight.device.index for layer in model] == [1, 0]
        assert context.device.index == 1
        for parameter in model.parameters():
            parameter.data += 1

    model = nn.Sequential(nn.Linear(2, 2).to(f"{KIND}:1"), nn.Linear(2, 2).to(f"{KIND}:0"))
    result = run(trainer, model=model, device=KIND, executor=executor, rounds=1)
    for trained, given in zip(result.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(trained, given + 1)


@pytest.fixture
def adapted(monkeypatch):
    """A frozen base that is too large for a worker to keep a spare of, on the only card."""
    monkeypatch.setattr(torch.get_device_module(KIND), "device_count", lambda: 1)
    base = nn.Embedding(600_000, 8, _weight=torch.ones(600_000, 8), _freeze=True)
    return nn.Sequential(base, nn.Linear(8, 2)).to(f"{KIND}:0")


def test_a_frozen_base_on_the_card_is_held_once(adapted, tmp_path):
    addresses = {torch_private.address_of(adapted[0].weight)}

    def trainer(model, data, context):
        ids = torch.tensor([1, 2], device=context.device)
        model(ids).sum().backward()
        model[1].weight.data -= model[1].weight.grad
        addresses.add(torch_private.address_of(model[0].weight))

    result = run(trainer, model=adapted, run_dir=tmp_path)
    addresses |= {torch_private.address_of(each[0].weight) for each in (adapted, result.model)}
    assert len(addresses) == 1


def test_writing_to_a_shared_base_changes_no_one_elses(adapted):
    def trainer(model, data, context):
        assert model[0].weight[0, 0] == 1
        model[0].weight.data += 1

    result = run(trainer, model=adapted, clients=small.clients(2), rounds=1)
    assert "frozen-changed" in small.codes(result)
    result.model[0].weight.zero_()
    assert adapted[0].weight.min() == adapted[0].weight.max() == 1
