"""A client's data as a `Trainer` takes it."""

import copy
from typing import Any

import torch
from msgspec import structs
from torch.utils.data import DataLoader, TensorDataset

from fedcore import seeds
from fedcore.clients import ClientData, is_loader_or_dataset
from fedcore.context import Context
from fedcore.metrics import Split
from fedcore.tasks import as_loader
from fedcore.work import as_dataset, as_tensor, borrowed_globals, seed_globals
from fedcore_adapters.lightning.library import overrides

_STAGES = {"train": "fit", "val": "fit", "test": "test"}
"""Many data modules make their validation rows for "fit" alone."""


def loader_of(rows: Any, batch_size: int, *, shuffle: bool) -> Any:
    """Lightning would read a list of batches, or `(X, y)`, as several loaders to go through."""
    if isinstance(rows, tuple | list) and rows and not is_loader_or_dataset(rows[0]):
        columns = isinstance(rows, tuple) and len(rows) == 2 and hasattr(rows[0], "shape")
        rows = TensorDataset(*map(as_tensor, rows)) if columns else as_dataset(rows)
        if not isinstance(rows, TensorDataset):
            return DataLoader(rows, batch_size=None)
    return as_loader(rows, batch_size, shuffle=shuffle)


def with_all_splits(library: Any, data: ClientData) -> ClientData:
    """A data module that is given alone also serves the splits that it has loaders for."""
    base = library.LightningDataModule
    if not isinstance(data.train, base) or data.val is not None or data.test is not None:
        return data
    has = [split for split in ("val", "test") if overrides(data.train, base, f"{split}_dataloader")]
    return structs.replace(data, **dict.fromkeys(has, data.train))


def private_copy(datamodule: Any, context: Context, split: Split = "train") -> Any:
    """One for this call, which gives this split to either kind of step. Its `setup` draws the same
    in every call, so that a `random_split` does not test on rows that another round trained on."""
    private = copy.copy(datamodule)
    if split != "train":
        private.val_dataloader = private.test_dataloader = getattr(private, f"{split}_dataloader")
    own, seed = private.setup, seeds.derive(0, "data module", client=context.client) % 2**32

    def setup(stage: str) -> None:
        with borrowed_globals(torch.get_num_threads(), context.device):
            seed_globals(seed, context.device)
            own(stage=_STAGES[split])

    private.setup = setup
    return private
