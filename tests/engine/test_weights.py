import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from fedcore import ClientData, Context, TrainResult, errors, events, executors, federate
from fedcore.weights import modules
from tests import small


class Odd(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.embed = nn.Embedding(3, 2, dtype=dtype)
        self.head = nn.Linear(2, 3, bias=False, dtype=dtype)
        self.head.weight = self.embed.weight
        nn.init.zeros_(self.embed.weight)
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        self.scale = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.phase = nn.Parameter(torch.zeros(2, dtype=torch.complex64))
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)
        self.notes = []


@federate.trainer.pytorch
def add_own_number(model: Odd, data: Dataset, context: Context) -> TrainResult:
    inner, number = modules.unwrap(model), context.client
    for tensor in (inner.embed.weight, inner.frozen, inner.scale, inner.phase, inner.mean):
        tensor.data += number
    inner.count = inner.count + 10 * number
    inner.seen[number] = True
    return TrainResult()


def run(model, trainer=add_own_number, **settings):
    clients = {1: ClientData(small.rows(3)), 2: ClientData(small.rows(1))}
    return small.federation(
        trainer, None, model=model, clients=clients, **{"rounds": 1} | settings
    ).run()


@pytest.mark.parametrize(
    ("dtype", "executor"),
    [
        (torch.float32, executors.InProcess()),
        (torch.float16, executors.InProcess()),
        (torch.bfloat16, executors.Processes(1)),
    ],
)
def test_each_kind_of_tensor_follows_its_rule(dtype, executor):
    result = run(Odd(dtype), executor=executor)
    expected = {
        "scale": torch.tensor(1.25, dtype=torch.float64),
        "phase": torch.full((2,), 1.25 + 0j),
        "mean": torch.full((2,), 1.25),
        "count": torch.tensor(20),
        "seen": torch.tensor([False, True, True]),
        "empty": torch.zeros(0, 2),
        "embed.weight": torch.full((3, 2), 1.25, dtype=dtype),
    }
    tied = {"head.weight": expected["embed.weight"]}
    torch.testing.assert_close(result.weights, expected | tied, rtol=0, atol=0)
    assert result.model.head.weight is result.model.embed.weight
    assert result.model.head.weight[0, 0] == 1.25
    assert result.model.frozen.tolist() == [1, 1]
    sent = result.store.events(events.UpdateAccepted)[0].bytes
    assert sent == sum(tensor.nbytes for tensor in expected.values())


def test_narrow_floats_are_summed_wider():
    @federate.trainer.pytorch
    def train(model: nn.Linear, data: Dataset) -> TrainResult:
        model.weight.data.fill_(1000)
        return TrainResult(examples=60_000)

    clients = {i: ClientData(small.rows(1)) for i in range(300)}
    for dtype in (torch.float16, torch.bfloat16):
        model = nn.Linear(1, 1, dtype=dtype)
        result = small.federation(train, None, model=model, clients=clients, rounds=1).run()
        assert result.weights["weight"].item() == 1000


def test_wrappers_do_not_change_names():
    plain = run(Odd()).weights
    assert small.same(run(torch.compile(Odd(), backend="eager")).weights, plain)
    assert small.same(run(nn.DataParallel(Odd())).weights, plain)
    nested = Odd()
    nested.embed = torch.compile(nested.embed, backend="eager")
    assert list(modules.layout_of(nested).tensors) == list(modules.layout_of(Odd()).tensors)


def test_a_client_finds_nothing_of_the_last_one():
    found = []

    @federate.trainer.pytorch
    def vandal(model: Odd, data: Dataset) -> TrainResult:
        found.append(
            (
                [(p.grad, p.requires_grad, p.dtype, p.sum().item()) for p in model.parameters()],
                (model.training, model.scratch.item(), list(model.notes), hasattr(model, "new")),
                (
                    len(model.head._forward_hooks),
                    torch.is_grad_enabled(),
                    torch.get_default_dtype(),
                ),
            )
        )
        (model.scale * 2).backward()
        model.frozen.data += 1
        model.frozen.requires_grad_()
        model.scratch += 1
        model.notes.append(1)
        model.new = 1
        model.head.register_forward_hook(print)
        model.eval()
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        return TrainResult()

    run(Odd(), vandal, rounds=2)
    assert len(found) == 4
    assert all(each == found[0] for each in found)
    assert torch.get_default_dtype() == torch.float32


def test_a_large_frozen_tensor_that_a_trainer_changes_is_put_back():
    model, found = Odd(), []
    model.frozen = nn.Parameter(torch.zeros(5 << 20), requires_grad=False)

    @federate.trainer.pytorch
    def train(model: Odd, data: Dataset) -> TrainResult:
        found.append(model.frozen[0].item())
        model.frozen += 1
        return TrainResult()

    run(model, train)
    assert found == [0, 0]


def test_models_that_cannot_be_federated_are_refused():
    with pytest.raises(errors.InvalidInput, match="nothing to federate"):
        small.federation(model=nn.Linear(1, 1).requires_grad_(False))
    with pytest.raises(errors.InvalidInput, match="'weight' has no values yet"):
        small.federation(model=nn.LazyLinear(1))
