"""Random models and clients, for holding groups to the plain path."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedcore import ClientData

WORDS, TOKENS, FEATURES, CLASSES = 400, 5, 90, 3


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(functional.gelu(self.up(self.norm(x)))))


class Twice(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


class Transposed(nn.Module):
    """Its weight has another use than a linear layer's."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width, bias=False)

    def forward(self, x):
        return self.layer(x).tanh() @ self.layer.weight


class Noisy(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale, self.unused = nn.Parameter(torch.ones(width)), nn.Linear(2, 2)

    def forward(self, x):
        return x * self.scale + 0.1 * torch.randn_like(x)


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, 2, 16, dropout=0.1, batch_first=True)

    def forward(self, x):
        return self.layer(x).mean(1)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


class Centering(nn.Module):
    """A row depends on the others, with no layer to show it."""

    def forward(self, x):
        return x - 0.5 * x.mean(0)


def frozen(width):
    return nn.Linear(width, width).requires_grad_(False)


MIDDLES = [
    Residual,
    Twice,
    Transposed,
    Noisy,
    frozen,
    lambda width: Centering(),
    nn.BatchNorm1d,
    nn.LayerNorm,
    lambda width: nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True)),
    lambda width: nn.Sequential(nn.Tanh(), nn.Dropout(0.3)),
    lambda width: nn.Sequential(nn.Linear(width, width, bias=False), nn.PReLU()),
]
TEXT_FRONTS = [
    lambda width: nn.Sequential(nn.Embedding(WORDS, width), Mean()),
    lambda width: nn.Sequential(nn.Embedding(WORDS, width, padding_idx=0), Residual(width), Mean()),
    lambda width: nn.EmbeddingBag(WORDS, width, padding_idx=0),
    lambda width: nn.EmbeddingBag(WORDS, width, mode="sum"),
    lambda width: nn.Sequential(nn.Embedding(WORDS, width), Attending(width)),
]


def random_case(seed):
    """A float64 model, so that any difference beyond rounding shows; its clients; and settings."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    width, text, regression = rng.choice([6, 64]), rng.random() < 0.4, rng.random() < 0.25
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        front = rng.choice(TEXT_FRONTS)(width) if text else nn.Linear(FEATURES, width)
        middle = [build(width) for build in rng.sample(MIDDLES, rng.randint(0, 3))]
        model = nn.Sequential(front, *middle, nn.Linear(width, CLASSES)).double()

    def examples(count):
        x = torch.randn(count, FEATURES, generator=generator, dtype=torch.float64)
        ids = torch.randint(rng.choice([9, WORDS]), (count, TOKENS), generator=generator)
        y = x[:, :CLASSES]
        return TensorDataset(ids if text else x, y if regression else y.argmax(1))

    def held(count):
        return rng.choice(
            [
                lambda: examples(count),
                lambda: examples(count).tensors,
                lambda: Subset(examples(count + 3), range(2, count + 2)),
                lambda: DataLoader(examples(count), size, shuffle=rng.random() < 0.5),
            ]
        )()

    size, equal = rng.choice([3, 4, 8]), rng.random() < 0.25
    counts = [2 * size if equal else rng.randint(1, 20) for _ in range(rng.randint(3, 7))]
    settings = {
        "batch_size": size,
        "lr": 0.03,
        "shuffle": rng.random() < 0.7,
        "momentum": rng.choice([0, 0, 0.8]),
        "weight_decay": rng.choice([0, 0, 0.1]),
        "drop_last": rng.random() < 0.15 and min(counts) >= size,
        **rng.choice([{}, {}, {"epochs": 2}, {"steps": 4}]),
        **({"loss": nn.MSELoss()} if regression else {}),
    }
    data = list(map(held, counts))
    if rng.random() < 0.4:  # Slices of one table, whose columns may be views of a wider one.
        slices = zip(*(each.split(counts) for each in examples(sum(counts)).tensors), strict=True)
        data = [Subset(TensorDataset(*each), range(len(each[0]))[::-1]) for each in slices]
    return model, {f"c{n}": ClientData(each) for n, each in enumerate(data)}, settings
