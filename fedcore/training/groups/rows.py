"""A client's data as tensors, and the batches and random draws that it would have alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from fedcore.training.columns import backing_tensors
from fedcore.weights import is_plain

Form = tuple[tuple[tuple[int, ...], torch.dtype], ...]
"""The shape and the dtype of each part of one example."""
RowNumbers = NDArray[np.int64]


class Passes(Struct, frozen=True, kw_only=True):
    """How the task goes through a client's data. A loader keeps its own batches and order."""

    batch_size: int
    epochs: int
    steps: int | None
    shuffle: bool
    drop_last: bool


class ClientRows(Struct, frozen=True):
    tensors: Sequence[Tensor]
    chosen: Tensor | None
    """Which of the tensors' rows are this client's, if not all."""
    count: int
    form: Form
    epochs: list[list[int]]
    """The size of each batch, in each epoch of its turn."""
    examples: int
    """The rows of one whole epoch, which are its weight."""
    shuffle: bool = False
    loader: DataLoader[Any] | None = None

    @classmethod
    def of(cls, data: Any, passes: Passes) -> "ClientRows | None":
        """None unless it has rows, which can be gathered from tensors without calling its code."""
        loader, size, drop_last = None, passes.batch_size, passes.drop_last
        if isinstance(data, DataLoader):
            if not _is_ordinary(data) or data.batch_size is None:
                return None
            loader, size, data = data, data.batch_size, data.dataset
            drop_last |= loader.drop_last
        if (columns := backing_tensors(data)) is None or not all(map(is_plain, columns[0])):
            return None
        tensors, chosen = columns
        count = (tensors[0] if chosen is None else chosen).shape[0]
        drawn = count if loader is None else len(loader.sampler)  # type: ignore[arg-type]
        whole, rest = divmod(drawn, size)
        if not (sizes := [size] * whole + [rest] * bool(rest and not drop_last)):
            return None
        epochs, more = (passes.epochs, 0) if not passes.steps else divmod(passes.steps, len(sizes))
        turn = [sizes] * epochs + [sizes[:more]] * bool(more)
        form = tuple((tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors)
        return cls(tensors, chosen, count, form, turn, sum(sizes), passes.shuffle, loader)

    @property
    def sizes(self) -> list[int]:
        """Of all its batches, in order."""
        return [size for epoch in self.epochs for size in epoch]

    def batches(self, generators: "ClientGenerators", numbers: RowNumbers) -> Iterator[list[int]]:
        """The `numbers` of each one's rows. An epoch's are drawn when it begins."""
        for sizes in self.epochs:
            order = numbers[self._order(generators)].tolist()
            for number, size in enumerate(sizes):
                yield order[number * sizes[0] : number * sizes[0] + size]

    def _order(self, generators: "ClientGenerators") -> RowNumbers:
        if (loader := self.loader) is not None:
            with generators.as_default():  # A loader begins by drawing its workers' seed.
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
                return np.fromiter(loader.sampler, np.int64)
        if self.shuffle:
            return torch.randperm(self.count, generator=generators.cpu).numpy()
        return np.arange(self.count)


def joined(
    clients: Sequence[ClientRows], device: torch.device
) -> tuple[list[Tensor], list[RowNumbers]]:
    """Tensors that hold the rows of all these clients, and which rows are each one's."""
    parts = list(zip(*(each.tensors for each in clients), strict=True))
    firsts = [_first_rows(part) for part in parts]
    if (
        firsts[0]
        and all(each == firsts[0] for each in firsts)
        and all(t.device == device for t, *_ in parts)
    ):
        rows = max(first + len(own) for first, own in zip(firsts[0], parts[0], strict=True))
        columns = [t.as_strided((rows, *t.shape[1:]), t.stride(), 0) for t, *_ in parts]
        own = (
            np.arange(c.count) if c.chosen is None else c.chosen.numpy(force=True) for c in clients
        )
        return columns, list(map(np.add, own, firsts[0]))
    columns = [
        torch.cat(
            [t if c.chosen is None else t[c.chosen] for c, t in zip(clients, part, strict=True)]
        )
        for part in parts
    ]
    ends = accumulate(each.count for each in clients)
    numbers = [np.arange(end - each.count, end) for each, end in zip(clients, ends, strict=True)]
    return [column.to(device) for column in columns], numbers


def _first_rows(tensors: Sequence[Tensor]) -> list[int] | None:
    """Where each begins, if all are slices of one tensor, so that no copy is needed."""
    if len({(each.untyped_storage().data_ptr(), each.stride()) for each in tensors}) > 1:
        return None
    places = [divmod(int(each.storage_offset()), each.stride(0) or 1) for each in tensors]
    return (
        None
        if not tensors[0].stride(0) or any(rest for _, rest in places)
        else [row for row, _ in places]
    )


def _is_ordinary(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler
    return (
        type(loader) is DataLoader
        and type(loader.batch_sampler) is BatchSampler
        and loader.collate_fn is default_collate
        and (
            type(sampler) is SequentialSampler
            or (type(sampler) is RandomSampler and sampler.generator is None)
        )
        and loader.generator is None
    )


class ClientGenerators:
    """What the process's generators would be in this client's turn."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device

    @cached_property
    def cpu(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)

    @cached_property
    def _on_device(self) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(self._seed)

    @contextmanager
    def as_default(self) -> Iterator[None]:
        device = self._device
        module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        torch.default_generator.set_state(self.cpu.get_state())
        if module:
            module.set_rng_state(self._on_device.get_state(), device)
        yield
        self.cpu.set_state(torch.default_generator.get_state())
        if module:
            self._on_device.set_state(module.get_rng_state(device))
