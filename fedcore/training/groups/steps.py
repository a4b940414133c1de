"""The order in which a group takes its clients' batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.training.groups.rows import ClientGenerators, ClientRows, joined

Schedule = list[tuple[int, list[int]]]
"""Each step's batch size and clients."""


def schedule_of(clients: Sequence[ClientRows], *, pads: bool) -> Schedule:
    """If it `pads`, each client's n-th batch is in the n-th step, filled up to the largest.

    Otherwise only batches of one size go together, so that a BatchNorm sees what it would see
    alone. An epoch's smaller last batches then wait for each other.
    """
    steps: dict[tuple[float, ...], list[int]] = defaultdict(list)
    largest: dict[tuple[float, ...], int] = defaultdict(int)
    for place, client in enumerate(clients):
        taken = 0
        for epoch, sizes in enumerate(client.epochs):
            for number, size in enumerate(sizes):
                last = size < sizes[0] or len(sizes) == 1
                key = (taken + number,) if pads else (epoch, np.inf if last else number, size)
                steps[key].append(place)
                if size > largest[key]:
                    largest[key] = size
            taken += len(sizes)
    return [(largest[key], steps[key]) for key in sorted(steps)]


def lengths_in(schedule: Schedule, clients: int) -> list[int]:
    """The rows of each client's steps together, with those that fill its batches up."""
    lengths = [0] * clients
    for size, places in schedule:
        for place in places:
            lengths[place] += size
    return lengths


class GroupStep:
    """One step of some of a group's clients, each on a batch of `size` rows."""

    def __init__(
        self,
        size: int,
        places: list[int],
        counts: list[int],
        seen: list[int],
        room: int,
        device: torch.device,
    ) -> None:
        """`counts` are each one's rows without the filling. `seen` are the rows of its earlier
        steps, and `room` the most of a whole turn."""
        self.size, self.places, self.counts, self.seen = size, places, counts, seen
        self.padded = min(counts) < size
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
        return rows.view(len(self.places), -1, history.shape[2])

    def record(self, history: Tensor, rows: Tensor) -> None:
        """Write this step's rows, which are (clients, size, width)."""
        if self._aligned:
            history[self.who, self.longest : self.longest + self.size] = rows
        else:
            history.flatten(0, 1).index_copy_(0, self._now, rows.flatten(0, 1).to(history.dtype))

    def filling(self) -> Tensor:
        """(clients, size): true at the rows that only fill a batch up."""
        filling = np.arange(self.size) >= np.array(self.counts)[:, None]
        return torch.from_numpy(filling).to(self._device)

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


def steps_with_batches(
    schedule: Schedule,
    clients: Sequence[ClientRows],
    generators: Sequence[ClientGenerators],
    device: torch.device,
) -> Iterator[tuple[GroupStep, list[Tensor]]]:
    """A batch's parts are (clients, size, ...). A short one repeats its first row."""
    columns, numbers = joined(clients, device)
    batches = list(map(ClientRows.batches, clients, generators, numbers))
    seen, room = [0] * len(clients), max(lengths_in(schedule, len(clients)))
    for size, places in schedule:
        drawn, counts = [], []
        for place in places:
            drawn += (own := next(batches[place])) + own[:1] * (size - len(own))
            counts.append(len(own))
        rows, shape = torch.from_numpy(np.array(drawn)).to(device), (len(places), size)
        step = GroupStep(size, places, counts, [seen[place] for place in places], room, device)
        yield step, [each.index_select(0, rows).view(*shape, *each.shape[1:]) for each in columns]
        for place in places:
            seen[place] += size
