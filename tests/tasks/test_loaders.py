import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

from fedcore import ClientData, TrainResult, errors, federate
from fedcore.tasks.loaders import Gathering
from fedcore.training import LocalSGD
from tests import small

ROWS = TensorDataset(torch.arange(276.0).view(3, 23, 4).transpose(0, 1), torch.arange(23))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * tensor for tensor in super().__getitem__(index)]


def epochs(make):
    """Two epochs' batches, each with a draw that shows the state of the global generator."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return [(batch, torch.rand(1)) for loader in [make()] * 2 for batch in loader]


@pytest.mark.parametrize(
    ("data", "settings", "gathered"),
    [
        (ROWS, dict, True),
        (ROWS, lambda: {"shuffle": True, "drop_last": True}, True),
        (ROWS, lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)}, True),
        (ROWS, lambda: {"sampler": RandomSampler(ROWS, True, 40)}, True),
        (Subset(Subset(ROWS, range(-20, 0)), [3, -1, 3, 7, 0, 9]), lambda: {"shuffle": True}, True),
        (Subset(ROWS, []), dict, True),
        (ROWS, lambda: {"sampler": [-1, 2]}, False),
        (ROWS, lambda: {"collate_fn": lambda rows: [row[1] for row in rows]}, False),
        (Doubled(*ROWS.tensors), dict, False),
        ((torch.ones(3), torch.zeros(3)), dict, False),
    ],
)
def test_batches_and_random_draws_are_those_of_torch(data, settings, gathered):
    expected = epochs(lambda: DataLoader(data, 5, **settings()))
    loader = DataLoader(data, 5, **settings())
    with Gathering([loader]):
        found = epochs(lambda: loader)
        batches = iter(loader)
        assert (type(batches).__module__ == Gathering.__module__) == gathered
        assert len(batches) == len(loader)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert [type(batch) for batch, _ in found] == [type(batch) for batch, _ in expected]


def test_the_trainer_gets_its_own_loader_and_cannot_spoil_its_rows():
    rows = small.rows(8)
    loader, before = DataLoader(rows, 8), rows.tensors[0].clone()

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader) -> TrainResult:
        next(iter(data))[0].zero_()
        data.collate_fn = len
        return TrainResult(metrics={"same": data is loader, "batch": next(iter(data))})

    result = small.federation(train, clients={0: ClientData(loader)}, rounds=1).run()
    assert result.metrics["train"] == {"same": 1, "batch": 8}
    assert type(loader) is DataLoader
    assert torch.equal(rows.tensors[0], before)


@pytest.mark.parametrize("settings", [{}, {"task": LocalSGD()}])
def test_a_subset_of_rows_that_are_not_there_fails(settings):
    clients = {0: ClientData(Subset(small.rows(8), [1, 2, 8]))}
    with pytest.raises(errors.AllClientsFailed, match="IndexError"):
        small.federation(clients=clients, **settings).run()
