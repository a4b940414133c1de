import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedcore import ClientData, TrainResult, errors, federate
from fedcore.tasks.loaders import loader_for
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


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        Subset(ROWS, torch.tensor([5, 1, 9, 9, 2, 0])),
        Subset(Subset(ROWS, range(-20, 0)), [3, -1, 3, 7, 0, 9]),
        Doubled(*ROWS.tensors),
    ],
)
def test_batches_and_random_draws_are_those_of_torch(data, shuffle):
    expected = epochs(lambda: DataLoader(data, 5, shuffle))
    loader = loader_for(data, 5, shuffle=shuffle)
    for make in (lambda: loader, lambda: DataLoader(loader.dataset, 5, shuffle)):
        found = epochs(make)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
        assert [type(batch) for batch, _ in found] == [type(batch) for batch, _ in expected]


def test_a_batch_of_plain_tensors_is_gathered_without_indexing_its_rows(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    (batch,) = loader_for(Subset(ROWS, [4, 2]), 5, shuffle=False)
    assert batch[1].tolist() == [4, 2]


def test_the_trainer_gets_its_own_loader_and_cannot_spoil_its_rows():
    rows = small.rows(8)
    loader, before = DataLoader(rows, 8), rows.tensors[0].clone()

    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader) -> TrainResult:
        next(iter(data))[0].zero_()
        data.collate_fn = len
        return TrainResult(
            metrics={"same": data is loader and type(data) is DataLoader, "batch": next(iter(data))}
        )

    result = small.federation(train, clients={0: ClientData(loader)}, rounds=1).run()
    assert result.metrics["train"] == {"same": 1, "batch": 8}
    assert type(loader) is DataLoader
    assert torch.equal(rows.tensors[0], before)


@pytest.mark.parametrize("settings", [{}, {"task": LocalSGD()}])
def test_a_subset_of_rows_that_are_not_there_fails(settings):
    clients = {0: ClientData(Subset(small.rows(8), [1, 2, 8]))}
    with pytest.raises(errors.AllClientsFailed, match="IndexError"):
        small.federation(clients=clients, **settings).run()
