"""The front door: from files to clients."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data.federated import FederatedData
from fedcore.data.idx import is_idx, read_idx
from fedcore.data.partition import IID, Partitioner
from fedcore.data.preprocessing import Preprocessing


def load(
    source: str | Path | Sequence[str | Path] = (),
    *,
    label: str | int | None = None,
    clients: int | None = None,
    partition: Partitioner | None = None,
    seed: int = 0,
) -> FederatedData:
    paths = [Path(source)] if isinstance(source, str | Path) else [Path(p) for p in source]
    if paths:
        train, test = read_idx([path for path in paths[0].iterdir() if is_idx(path)])
        x, y, tx, ty = train.x / np.float32(255), train.y, test.x / np.float32(255), test.y
    else:
        table = np.loadtxt(Path(__file__).parent / "embedded/digits.csv.gz", "f4", delimiter=",")
        images, digits = table[:, :64].reshape(-1, 8, 8) / 16, table[:, 64]
        x, y, tx, ty = images[360:], digits[360:], images[:360], digits[:360]

    def dataset(x, y):
        return TensorDataset(torch.tensor(x[:, None]), torch.tensor(y).long())

    shares = (partition or IID()).split(y, clients or 10, seed=seed)
    return FederatedData(
        clients={name: ClientData(train=dataset(x[r], y[r])) for name, r in shares.items()},
        test=dataset(tx, ty),
        client_tests={},
        preprocessing=Preprocessing(input_shape=(1, *x.shape[1:]), labels=tuple("0123456789")),
        examples=len(y) + len(ty),
        label_counts={
            name: tuple(np.bincount(y[r].astype(int), minlength=10).tolist())
            for name, r in shares.items()
        },
        notes=(),
    )
