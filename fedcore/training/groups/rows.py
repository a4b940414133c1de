"""A client's data as tensors, and the order in which a group takes its clients' batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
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

from fedcore.training.columns import columns_of
from fedcore.weights import is_plain

Form = tuple[tuple[tuple[int, ...], torch.dtype], ...]
"""The shape and the dtype of each part of one example."""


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
        if (columns := columns_of(data)) is None or not all(map(is_plain, columns[0])):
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
    def length(self) -> int:
        """The rows of all its steps together."""
        return sum(map(sum, self.epochs))

    def column(self, place: int) -> Tensor:
        tensor, chosen = self.tensors[place], self.chosen
        return tensor if chosen is None else tensor.index_select(0, chosen.to(tensor.device))

    def order(self, generators: "ClientGenerators") -> NDArray[np.int64]:
        """One epoch's rows, from the very draws that the client would make alone."""
        if (loader := self.loader) is not None:
            with generators.as_default():  # A loader begins by drawing its workers' seed.
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
                return np.fromiter(loader.sampler, np.int64)
        if self.shuffle:
            return torch.randperm(self.count, generator=generators.cpu).numpy()
        return np.arange(self.count)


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
    def on_device(self) -> torch.Generator:
        if self._device.type == "cpu":
            return self.cpu
        return torch.Generator(self._device).manual_seed(self._seed)

    @contextmanager
    def as_default(self) -> Iterator[None]:
        device = self._device
        module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        torch.default_generator.set_state(self.cpu.get_state())
        if module:
            module.set_rng_state(self.on_device.get_state(), device)
        yield
        self.cpu.set_state(torch.default_generator.get_state())
        if module:
            self.on_device.set_state(module.get_rng_state(device))


def schedule(clients: Sequence[ClientRows]) -> list[tuple[int, list[int]]]:
    """Each step's batch size and clients.

    Only batches of one size go together, so nothing is padded, and a loss or a BatchNorm sees what
    it would see alone. An epoch's smaller last batches wait for each other.
    """
    steps: dict[tuple[int, float, int], list[int]] = defaultdict(list)
    for place, client in enumerate(clients):
        for epoch, sizes in enumerate(client.epochs):
            for number, size in enumerate(sizes):
                last = size < sizes[0] or len(sizes) == 1
                steps[epoch, np.inf if last else number, size].append(place)
    return [(key[2], steps[key]) for key in sorted(steps)]


class GroupStep:
    """One step of some of a group's clients, each on a batch of `size` rows."""

    def __init__(
        self, size: int, places: list[int], seen: list[int], room: int, device: torch.device
    ) -> None:
        """`seen` are the rows of each one's earlier steps, and `room` the most of a whole turn."""
        self.size, self.places, self.seen = size, places, seen
        self.longest = max(seen)
        self._room, self._device = room, device
        adjacent = places[-1] - places[0] == len(places) - 1
        self.who: slice | Tensor = slice(places[0], places[-1] + 1) if adjacent else self.indices
        self._aligned = adjacent and min(seen) == self.longest

    @cached_property
    def indices(self) -> Tensor:
        return torch.tensor(self.places, device=self._device)

    def earlier(self, history: Tensor) -> Tensor:
        """Of a tensor (clients, room, width), the rows of earlier steps. A client with fewer than
        `longest` has its first row again in their place."""
        if self._aligned:
            return history[self.who, : self.longest]
        rows = history.flatten(0, 1).index_select(0, self._earlier)
        return rows.unflatten(0, (len(self.places), -1))

    def record(self, history: Tensor, rows: Tensor) -> None:
        """Write this step's rows, which are (clients, size, width)."""
        if self._aligned:
            history[self.who, self.longest : self.longest + self.size] = rows
        else:
            history.flatten(0, 1).index_copy_(0, self._now, rows.flatten(0, 1).to(history.dtype))

    def marks(self) -> Tensor:
        """(clients, room): true at this step's rows."""
        since = np.arange(self._room) - np.array(self.seen)[:, None]
        return torch.from_numpy((since >= 0) & (since < self.size)).to(self._device)

    @cached_property
    def _earlier(self) -> Tensor:
        rows = np.arange(self.longest)
        return self._flat(np.where(rows < np.array(self.seen)[:, None], rows, 0))

    @cached_property
    def _now(self) -> Tensor:
        return self._flat(np.array(self.seen)[:, None] + np.arange(self.size))

    def _flat(self, rows: NDArray[np.int64]) -> Tensor:
        starts = np.array(self.places)[:, None] * self._room
        return torch.from_numpy((starts + rows).ravel()).to(self._device)


class GroupBatches:
    """The clients' rows in one set of tensors on the device, from which each step gathers."""

    def __init__(
        self,
        clients: Sequence[ClientRows],
        generators: Sequence[ClientGenerators],
        device: torch.device,
    ) -> None:
        columns = range(len(clients[0].tensors))
        self._columns = [torch.cat([c.column(i) for c in clients]).to(device) for i in columns]
        starts = np.cumsum([0, *(client.count for client in clients)])
        self._batches = list(map(_batches, clients, generators, starts))
        self._device = device

    def take(self, step: GroupStep) -> list[Tensor]:
        """The next batches of the step's clients, as (clients, size, ...)."""
        drawn = np.concatenate([next(self._batches[place]) for place in step.places])
        rows, shape = torch.from_numpy(drawn).to(self._device), (len(step.places), step.size)
        return [column.index_select(0, rows).unflatten(0, shape) for column in self._columns]


def _batches(client: ClientRows, generators: ClientGenerators, start: int) -> Iterator[Any]:
    for sizes in client.epochs:
        order = client.order(generators) + start
        for number, size in enumerate(sizes):
            yield order[number * sizes[0] :][:size]
