"""The ways of giving a client its rows. Each client must use its own, and weigh as many."""

from collections import deque

import datasets
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from oracle import BATCH, Case, main, ready_batches
from torch import nn
from torch.utils import data as td
from torch.utils.data import DataLoader, Dataset, TensorDataset


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, place):
        return self.x[place], self.y[place]


class Stream(td.IterableDataset):
    def __init__(self, items):
        self.items = list(items)

    def __iter__(self):
        return iter(self.items)


class ShardedStream(Stream):
    def __iter__(self):
        worker = td.get_worker_info()
        return iter(self.items[worker.id :: worker.num_workers])


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


class Together(Rows):
    def __getitems__(self, places):
        return pairs(self.x[places], self.y[places])


class OwnLoader(DataLoader):
    def __iter__(self):
        return ((x.clone(), y) for x, y in super().__iter__())


class Batches:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        yield from ready_batches(self.x, self.y)


class SizedBatches(Batches):
    def __len__(self):
        return -(-len(self.y) // BATCH)


class Unsized(td.Sampler):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def pairs(x, y):
    return list(zip(x, y, strict=True))


def among_others(x, y):
    """The client's rows come first, and any use of the others makes the model NaN."""
    return TensorDataset(
        torch.cat([x, torch.full((50, 4), torch.nan)]), torch.cat([y, y[[0] * 50]])
    )


def own(y):
    return list(range(len(y)))


def sampled(sampler, size=BATCH):
    return lambda x, y: DataLoader(among_others(x, y), size, sampler=sampler(y))


def index_batches(y):
    return [each.tolist() for each in torch.arange(len(y)).split(BATCH)]


def table(x, y):
    return datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).with_format("torch")


def as_pair(rows):
    return td.default_collate([(row["x"], row["y"]) for row in rows])


def loaded(rows):
    return DataLoader(rows, BATCH, generator=torch.Generator())


def one_batch(x, y):
    return [(x, y)]


def whole_batches(x, y):
    return ready_batches(x, y)[: len(y) // BATCH]


def every_other(x, y):
    return ready_batches(x[::2], y[::2])


def uniform_but_for_the_others(y):
    weights = [1.0] * len(y) + [0.0] * 50
    return td.WeightedRandomSampler(weights, len(y), replacement=False)


LOADERS = {
    "loader": (lambda x, y: DataLoader(Rows(x, y), BATCH), ready_batches),
    "shuffled loader": (lambda x, y: DataLoader(Rows(x, y), 99, shuffle=True), one_batch),
    "drop_last": (lambda x, y: DataLoader(Rows(x, y), BATCH, drop_last=True), whole_batches),
    "list of indices": (sampled(own), ready_batches),
    "subset sampler": (sampled(lambda y: td.SubsetRandomSampler(own(y)), 99), one_batch),
    "weighted sampler": (sampled(uniform_but_for_the_others, 99), one_batch),
    "sampler without a length": (sampled(lambda y: Unsized(own(y))), ready_batches),
    "distributed sampler": (
        sampled(lambda y: td.DistributedSampler(y, 2, 0, shuffle=False)),
        every_other,
    ),
    "batch sampler": (
        lambda x, y: DataLoader(among_others(x, y), batch_sampler=index_batches(y)),
        ready_batches,
    ),
    "sampler of batches": (sampled(index_batches, None), ready_batches),
    "loader of ready batches": (lambda x, y: DataLoader(ready_batches(x, y), None), ready_batches),
    "loader of a stream": (lambda x, y: DataLoader(Stream(pairs(x, y)), BATCH), ready_batches),
    "loader of a stream of batches": (
        lambda x, y: DataLoader(Stream(ready_batches(x, y)), None),
        ready_batches,
    ),
    "loader with a process": (
        lambda x, y: DataLoader(ShardedStream(pairs(x, y)), BATCH, num_workers=1),
        ready_batches,
    ),
    "loader of a table": (
        lambda x, y: DataLoader(table(x, y), BATCH, collate_fn=as_pair),
        ready_batches,
    ),
    "loader of a streamed table": (
        lambda x, y: DataLoader(
            table(x, y).to_iterable_dataset().with_format("torch"), BATCH, collate_fn=as_pair
        ),
        ready_batches,
    ),
    "random sampler of fewer rows": (
        sampled(lambda y: td.RandomSampler(y[:1], replacement=True, num_samples=len(y))),
        lambda x, y: ready_batches(x[[0] * len(y)], y[[0] * len(y)]),
    ),
    "batch sampler with drop_last": (
        lambda x, y: DataLoader(
            among_others(x, y), batch_sampler=td.BatchSampler(own(y), BATCH, True)
        ),
        whole_batches,
    ),
    "tensor of indices": (sampled(lambda y: torch.arange(len(y))), ready_batches),
    "stream with drop_last": (
        lambda x, y: DataLoader(Stream(pairs(x, y)), BATCH, drop_last=True),
        whole_batches,
    ),
    "persistent processes": (
        lambda x, y: DataLoader(Rows(x, y), BATCH, num_workers=1, persistent_workers=True),
        ready_batches,
    ),
    "loader of arrays": (lambda x, y: DataLoader(Rows(x.numpy(), y.numpy()), BATCH), ready_batches),
    "loader of a data pipe": (
        lambda x, y: DataLoader(td.datapipes.iter.IterableWrapper(pairs(x, y)), BATCH),
        ready_batches,
    ),
    "loader of accelerate": (
        lambda x, y: prepare_data_loader(DataLoader(Rows(x, y), BATCH), None, 1, 0),
        ready_batches,
    ),
    "skipping loader of accelerate": (
        lambda x, y: skip_first_batches(DataLoader(Rows(x, y), BATCH), 1),
        lambda x, y: ready_batches(x, y)[1:],
    ),
    "loader of a split": (
        lambda x, y: DataLoader(td.random_split(Rows(x, y), [len(y), 0])[0], 99),
        one_batch,
    ),
    "shard of a table": (
        lambda x, y: DataLoader(table(x, y).shard(2, 0, False), BATCH, collate_fn=as_pair),
        every_other,
    ),
    "filtered stream of a table": (
        lambda x, y: DataLoader(
            table(x, y).to_iterable_dataset().filter(lambda row: row["y"] > 0).with_format("torch"),
            BATCH,
            collate_fn=as_pair,
        ),
        lambda x, y: ready_batches(x[y > 0], y[y > 0]),
    ),
    "subclass of a loader": (lambda x, y: OwnLoader(Rows(x, y), BATCH), ready_batches),
    "rows fetched together": (lambda x, y: DataLoader(Together(x, y), BATCH), ready_batches),
    "one row a batch": (
        lambda x, y: DataLoader(Rows(x, y)),
        lambda x, y: pairs(x[:, None], y[:, None]),
    ),
    "range of indices": (sampled(lambda y: range(0, len(y), 2)), every_other),
    "array of indices": (sampled(lambda y: torch.arange(len(y)).numpy()), ready_batches),
    "padded distributed sampler": (
        sampled(lambda y: td.DistributedSampler(y, 2, 1, shuffle=False)),
        lambda x, y: every_other(torch.cat([x, x[:1]])[1:], torch.cat([y, y[:1]])[1:]),
    ),
    "stream with a length": (
        lambda x, y: DataLoader(SizedStream(pairs(x, y)), BATCH),
        ready_batches,
    ),
}
BATCHES = {
    "ready batches": ready_batches,
    "own iterable": Batches,
    "own loader": SizedBatches,
    "tuple of batches": lambda x, y: tuple(ready_batches(x, y)),
    "deque of batches": lambda x, y: deque(ready_batches(x, y)),
}
DATA_SETS = {
    "tensors": TensorDataset,
    "own data set": Rows,
    "list of pairs": pairs,
    "subset": lambda x, y: td.Subset(among_others(x, y), own(y)),
    "concatenation": lambda x, y: Rows(x[:5], y[:5]) + TensorDataset(x[5:], y[5:]),
    "stack": td.StackDataset,
    "stream": lambda x, y: Stream(pairs(x, y)),
    "chain": lambda x, y: Stream(pairs(x[:5], y[:5])) + Stream(pairs(x[5:], y[5:])),
}

ZOO = {
    "generator": Case(
        model,
        give=lambda x, y: (each for each in ready_batches(x, y)),
        warns="one-pass-data",
        unsendable=True,
    )
}
for name, (give, used) in LOADERS.items():
    ZOO[name] = Case(model, give=give, used=used)
    ZOO[f"{name}, LocalSGD"] = Case(model, give=give, used=used, local_sgd=True)
for name, give in BATCHES.items():
    ZOO[name] = Case(model, give=give)
    ZOO[f"{name}, LocalSGD"] = Case(model, give=give, local_sgd=True)
for name, give in DATA_SETS.items():
    ZOO[name] = Case(model, give=give, wants=Dataset, read=loaded)
    ZOO[f"{name}, LocalSGD"] = Case(model, give=give, local_sgd=True)
for name in ("list of indices", "sampler without a length", "batch sampler", "sampler of batches"):
    ZOO[f"{name}, as a data set"] = Case(model, give=LOADERS[name][0], wants=Dataset, read=loaded)

if __name__ == "__main__":
    main(ZOO)
