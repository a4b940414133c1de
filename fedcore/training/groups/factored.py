"""A matrix or a table that a group shares, beside each client's change to it.

The gradient of a linear layer is `Eᵀ A`, where the rows of A are its inputs and the rows of E the
gradients of its outputs. So after any steps of SGD a client's matrix is

    scale * W + Eᵀ diag(rates) A

with all the rows that it has seen, and its next output is `scale * x Wᵀ + (x Aᵀ) diag(rates) E`.
The first product is one large one for the whole group, and the second is small while a client has
few rows. An embedding is the same with one-hot inputs, so only the rows that it looked up change.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from fedcore.training.groups.linear import GroupLinear
from fedcore.training.groups.stacked import Rates, StackedTensor
from fedcore.training.groups.steps import GroupStep
from fedcore.weights import torch_private

_LARGE_PRODUCT = 1 << 22
"""Multiplications from which oneDNN makes up for its longer start."""


class Coefficients:
    """`scale` and `rates`, for all layers. SGD is linear in the gradients, so they take the same
    steps as a weight would: `scale` with no gradient, and a row's rate with 1 in its own step."""

    def __init__(
        self, lengths: Sequence[int], rates: Rates, like: Tensor, *, aligned: bool
    ) -> None:
        """If `aligned`, the clients of a step have all seen equally many rows."""
        self.lengths = lengths
        self.scale = StackedTensor(like.new_ones(()), len(lengths), rates)
        self.rates = StackedTensor(like.new_zeros(max(lengths)), len(lengths), rates)
        self.shrinks = bool(rates.weight_decay)
        self._constant = aligned and not rates.moves_without_gradient
        if self._constant:
            self.rates.values.fill_(-rates.lr)

    def step(self, step: GroupStep) -> None:
        if self._constant:
            return
        self.rates.step(step.who, step.marks().to(self.rates.values.dtype))
        if self.shrinks:
            self.scale.step(step.who, self.scale.values.new_zeros(len(step.places)))

    @cached_property
    def written(self) -> Tensor:
        """The places of all clients' rows among (clients * room)."""
        room = max(self.lengths)
        rows = torch.arange(room) < torch.tensor(self.lengths).unsqueeze(1)
        return rows.flatten().nonzero().flatten().to(self.rates.values.device)


class FactoredTensor:
    def __init__(self, start: Tensor, coefficients: Coefficients) -> None:
        self.start, self._coefficients = start, coefficients

    def step(self, step: GroupStep, gradients: Sequence[Tensor | None]) -> None:
        """`gradients` are those of `leaves`."""
        raise NotImplementedError

    def leaves(self) -> list[Tensor]:
        return []

    def norms(self) -> Tensor:
        """For each client, no less than the norm of its change."""
        norms, scale = self._norms(), self._coefficients.scale.values
        return norms + (1 - scale).abs() * self.start.norm() if self._shrinks else norms

    def total(self, weights: Tensor, into: Tensor) -> None:
        """The clients' changes, weighted and summed."""
        self._total(weights, into)
        if self._shrinks:
            into.addcmul_(self.start, weights.dot(self._coefficients.scale.values - 1))

    def trained(self, place: int, into: Tensor) -> None:
        torch.mul(self.start, self._coefficients.scale.values[place], out=into)
        self._add_change(place, into)

    @property
    def _shrinks(self) -> bool:
        return self._coefficients.shrinks

    def _norms(self) -> Tensor:
        raise NotImplementedError

    def _total(self, weights: Tensor, into: Tensor) -> None:
        raise NotImplementedError

    def _add_change(self, place: int, into: Tensor) -> None:
        raise NotImplementedError


class FactoredLinear(FactoredTensor, GroupLinear):
    def __init__(self, start: Tensor, coefficients: Coefficients, rows: int) -> None:
        """`rows` go through the layer for each example, such as its tokens."""
        super().__init__(start, coefficients)
        outputs, inputs = start.shape
        shape = coefficients.rates.values.shape
        self._inputs = start.new_empty(*shape, rows * inputs)
        self._errors = start.new_empty(*shape, rows * outputs)
        self._inputs[:, 0] = self._errors[:, 0] = 0  # See `GroupStep.earlier`.
        self._rows = rows
        self._past: tuple[Tensor, Tensor, Tensor] | None = None
        self.uses = []

    def times(self, step: GroupStep, x: Tensor, *, backward: bool) -> Tensor:
        if step.longest and self._past is None:
            rates = self._coefficients.rates.of(step.who)[:, None, : step.longest]
            self._past = (
                *self._as_rows(step.earlier(self._inputs), step.earlier(self._errors)),
                rates.repeat_interleave(self._rows, 2) if self._rows > 1 else rates,
            )
        shared = self._transposed if backward else self.start
        result = _product(x.flatten(0, 1), shared).resize_(*x.shape[:2], len(shared))
        if self._shrinks:
            result.mul_(self._coefficients.scale.of(step.who).view(-1, 1, 1))
        if self._past is not None:
            inputs, errors, rates = self._past
            near, far = (errors, inputs) if backward else (inputs, errors)
            result.baddbmm_(torch.bmm(x, near.mT).mul_(rates), far)
        return result

    def step(self, step: GroupStep, gradients: Sequence[Tensor | None]) -> None:
        self._past = None
        for history, rows in zip((self._inputs, self._errors), self.taken(), strict=True):
            step.record(history, rows.reshape(len(step.places), step.size, history.shape[2]))

    @cached_property
    def _transposed(self) -> Tensor:
        return self.start.T.contiguous()

    def _as_rows(self, inputs: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        if self._rows == 1:
            return inputs, errors
        lead = (*inputs.shape[:-2], -1)
        return inputs.reshape(*lead, self.start.shape[1]), errors.reshape(*lead, len(self.start))

    @cached_property
    def _written(self) -> tuple[Tensor, Tensor, Tensor]:
        """All clients' inputs, errors and rates, with an example to a row."""
        rates, written = self._coefficients.rates.values, self._coefficients.written
        parts = [each.flatten(0, 1) for each in (self._inputs, self._errors, rates)]
        if len(written) < rates.numel():
            parts = [each.index_select(0, written) for each in parts]
        return parts[0], parts[1], parts[2]

    def _norms(self) -> Tensor:
        inputs, errors, rates = self._written
        each = torch.zeros_like(self._coefficients.rates.values)
        bounds = vector_norm(inputs, dim=1) * vector_norm(errors, dim=1) * rates.abs()
        each.view(-1)[self._coefficients.written] = bounds
        return each.sum(1)

    def _total(self, weights: Tensor, into: Tensor) -> None:
        inputs, errors, rates = self._written
        shares = weights[self._coefficients.written // self._inputs.shape[1]] * rates
        inputs, errors = self._as_rows(inputs, errors * shares.unsqueeze(1))
        into.copy_(_product(errors.T, inputs.T))

    def _add_change(self, place: int, into: Tensor) -> None:
        own = slice(self._coefficients.lengths[place])
        rates = self._coefficients.rates.values[place, own, None]
        inputs, errors = self._as_rows(self._inputs[place, own], self._errors[place, own] * rates)
        into.addmm_(errors.T, inputs)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T`. torch's usual library uses half the width of AMD's CPUs, and oneDNN all."""
    large = x.is_cpu and x.dtype is torch.float32 and len(x) * matrix.numel() >= _LARGE_PRODUCT
    return torch_private.onednn_linear(x, matrix) if large and _is_amd() else torch.mm(x, matrix.T)


@cache
def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and b"AuthenticAMD" in info.read_bytes()


class FactoredEmbedding(FactoredTensor):
    """A client's change to a row gets a slot once it looks that row up."""

    def __init__(self, start: Tensor, coefficients: Coefficients, rates: Rates) -> None:
        super().__init__(start, coefficients)
        self._rates = rates
        self._keys = start.new_empty(0, dtype=torch.int64)
        """Of each slot: the client's place times the table's length, plus the row."""
        keys = len(coefficients.lengths) * len(start)
        self._slots = start.new_full((keys,), -1, dtype=torch.int32)
        self._changes = StackedTensor(start.new_zeros(start.shape[1]), 0, rates)
        self._uses: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def __call__(self, step: GroupStep, ids: Tensor, padding: int | None) -> Tensor:
        length = len(self.start)
        if ids.min() < 0 or ids.max() >= length:  # It would be another client's row.
            raise IndexError("An index lies outside the embedding.")
        first = (step.indices * length).view(-1, *[1] * (ids.ndim - 1))
        keys, places = (ids + first).unique(return_inverse=True)
        rows, slots = keys % length, self._slots_of(keys)
        table = self.start.index_select(0, rows)
        if self._shrinks:
            table.mul_(self._coefficients.scale.values[keys // length].unsqueeze(1))
        table.add_(self._changes.of(slots)).requires_grad_()
        self._uses.append((table, slots, None if padding is None else rows == padding % length))
        return functional.embedding(places, table)

    def leaves(self) -> list[Tensor]:
        return [table for table, _, _ in self._uses]

    def step(self, step: GroupStep, gradients: Sequence[Tensor | None]) -> None:
        uses, self._uses = self._uses, []
        parts = []
        for (_, slots, padded), gradient in zip(uses, gradients, strict=True):
            assert gradient is not None
            if padded is not None:
                gradient[padded] = 0
            parts.append((slots, gradient))
        ((who, total),) = parts[:1]
        if len(parts) > 1 or self._rates.moves_without_gradient:
            who = torch.isin(self._keys // len(self.start), step.indices).nonzero().flatten()
            total = self.start.new_zeros(len(who), self.start.shape[1])
            for slots, gradient in parts:
                total.index_add_(0, torch.searchsorted(who, slots), gradient)
        self._changes.step(who, total)

    def _slots_of(self, keys: Tensor) -> Tensor:
        new, used = keys[self._slots[keys] < 0], len(self._keys)
        self._slots[new] = torch.arange(used, used + len(new), dtype=torch.int32, device=new.device)
        self._keys = torch.cat([self._keys, new])
        self._changes.grow(len(self._keys))
        return self._slots[keys].long()

    @cached_property
    def _written(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each slot's client, row and change."""
        keys, length = self._keys, len(self.start)
        return keys // length, keys % length, self._changes.values[: len(keys)]

    def _norms(self) -> Tensor:
        owners, _, changes = self._written
        norms = self.start.new_zeros(len(self._coefficients.lengths))
        return norms.index_add_(0, owners, vector_norm(changes, dim=1))

    def _total(self, weights: Tensor, into: Tensor) -> None:
        owners, rows, changes = self._written
        changes = changes * weights[owners].unsqueeze(1)
        if into.is_cpu:  # Each of the two adds in a fixed order only on that kind of device.
            into.zero_().index_add_(0, rows, changes)
        else:
            into.zero_().index_put_((rows,), changes, accumulate=True)

    def _add_change(self, place: int, into: Tensor) -> None:
        owners, rows, changes = self._written
        into.index_add_(0, rows[owners == place], changes[owners == place])
