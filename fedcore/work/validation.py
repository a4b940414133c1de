"""The server's half of one update: decode it, and check it before it touches a sum."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from fedcore.errors import InvalidUpdate
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.extras import extras_in_round
from fedcore.ports.jobs import Broadcast
from fedcore.ports.stage import (
    Capability,
    ReceiveContext,
    Update,
    capabilities_of,
    masking_stage,
)
from fedcore.weights import Specs, TensorSpec, Weights, as_real
from fedcore.work.examples import checked_count
from fedcore.work.uploads import sends_deltas, subtract

_LARGE = 8 << 20
"""Bytes of weights from which a pass over them goes to memory rather than to a cache."""
_MODEST = 1e37
"""If two tensors' sums of squares are below this, that of their difference fits in a float32."""


class UpdateValidator:
    """Decodes each update through the stages' `receive`, and checks its shapes, dtypes, values and
    weight before it is summed.
    """

    def __init__(self, terms: ProtocolConfig) -> None:
        layout = terms.layout
        self._seal = seal = masking_stage(terms.stages)
        self._terms = terms
        self._trained = None if sends_deltas(terms) else layout.averaged()
        self._deltas = layout.deltas() if seal is None else {}
        self._counters = layout.having("counter")
        self._extras = self._extras_given({})
        self._receivers = [
            (place, stage)
            for place, stage in enumerate(terms.stages)
            if Capability.RECEIVES in capabilities_of(stage) and (seal is None or stage is seal)
        ]
        self.fusable = (
            self._trained == self._deltas
            and not (self._receivers or self._extras or terms.collect or terms.raw_updates)
            and sum(spec.nbytes for spec in self._deltas.values()) >= _LARGE
        )
        self._modest: dict[tuple[int, int], bool] = {}

    def can_fuse(self, update: Update, broadcast: Broadcast, *, first: bool) -> bool:
        """Whether `Sum.add_trained` may take the place of `accept` for an update from this process.

        That pays from 8 MiB of weights on, and needs an update that no stage changes. One pass over
        it shows that it is safe to sum. The check cannot join the summing pass, because a bad
        update must not touch the sum. The `first` update of a block has no sum to spoil, and needs
        no such pass.
        """
        if not self.fusable or not update.weight:
            return False
        if first:
            start = (broadcast.weights[name] for name in self._deltas)
            return all(map(_is_dense, (*start, *update.trained.values())))
        if (version := (broadcast.round, broadcast.staleness)) not in self._modest:
            start = (broadcast.weights[name] for name in self._deltas)
            self._modest = {version: all(map(_is_modest, start))}
        return self._modest[version] and all(map(_is_modest, update.trained.values()))

    def accept(self, update: Update, broadcast: Broadcast, *, fitted: bool = False) -> Update:
        """Return the update ready to sum, or raise `InvalidUpdate`. Its tensors are changed in
        place.

        `fitted` says that it was trained in this process, where its tensors' specs were already
        checked.
        """
        examples = checked_count(update.examples, self._terms.max_examples)
        delta = update.delta
        if self._trained is not None:
            if not fitted:
                check_specs(update.trained, self._trained)
            delta = subtract(update.trained, broadcast.weights, self._deltas)
        update = structs.replace(update, weight=examples, delta=delta, trained={})
        for place, stage in reversed(self._receivers):
            receipt = ReceiveContext(**context_fields(self._terms, broadcast, place))
            try:
                update = stage.receive(update, receipt)
            except InvalidUpdate:
                raise
            except Exception as error:  # A stage tripped over tensors that it did not expect.
                raise InvalidUpdate(f"{type(stage).__name__} cannot read it: {error!r}") from error
        if self._trained is None or self._receivers:
            check_specs(update.delta, self._deltas)
        if update.counters:
            check_specs(update.counters, self._counters)
        if update.extras or self._extras:
            announced = broadcast.announced
            check_specs(update.extras, self._extras_given(announced) if announced else self._extras)
            check_finite(update.extras)
        check_finite(update.delta)
        if not 0 <= update.weight < math.inf:
            raise InvalidUpdate(f"its weight is {update.weight}")
        return update

    def _extras_given(self, announced: Mapping[int, Weights]) -> Specs:
        layout, seal = self._terms.layout, self._seal
        extras = extras_in_round(self._terms.stages, layout, announced, but=seal)
        return extras if seal is None else seal.sealed(layout, extras)


def context_fields(terms: ProtocolConfig, broadcast: Broadcast, place: int) -> dict[str, Any]:
    """What both halves of the stage at this place are told: a `ReceiveContext`'s fields."""
    return {
        "round": broadcast.round,
        "seed": terms.seed,
        "layout": terms.layout,
        "weights": broadcast.weights,
        "staleness": broadcast.staleness,
        "announced": broadcast.announced.get(place, {}),
    }


def check_specs(tensors: Mapping[str, Tensor], specs: Specs) -> None:
    if tensors.keys() != specs.keys():
        if missing := specs.keys() - tensors.keys():
            raise InvalidUpdate(f"tensor {min(missing)!r} is missing")
        raise InvalidUpdate(f"unexpected tensor {min(tensors.keys() - specs.keys())!r:.100}")
    for name, spec in specs.items():
        tensor = tensors[name]
        if tensor.shape != spec.shape or tensor.dtype != spec.torch_dtype:
            wrong = "shape" if tensor.shape != spec.shape else "dtype"
            found = TensorSpec.of(tensor)
            raise InvalidUpdate(f"tensor {name!r} has the wrong {wrong}: {found}, not {spec}")


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    """Refuse NaN, infinities, and values so large that a weighted sum of them could overflow.

    A dot product finds all three in one pass: in float32 it overflows from 1.8e19 on.
    """
    for name, tensor in tensors.items():
        dtype = tensor.dtype
        if (dtype.is_floating_point or dtype.is_complex) and not math.isfinite(_squares(tensor)):
            raise _refusal(name, tensor)


def checked_squares(name: str, piece: Tensor, so_far: float) -> float:
    """`check_finite`, for a tensor that comes in pieces. Returns the new sum of squares."""
    if not (squares := so_far + _squares(piece)) <= torch.finfo(piece.dtype).max:
        raise _refusal(name, piece)
    return squares


def _refusal(name: str, tensor: Tensor) -> InvalidUpdate:
    finite = bool(_real_and_wide(tensor).isfinite().all())
    what = "values too large to sum" if finite else "non-finite values (NaN or Inf)"
    return InvalidUpdate(f"tensor {name!r} has {what}")


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()


def _is_modest(tensor: Tensor) -> bool:
    return _is_dense(tensor) and _squares(tensor) < _MODEST


def _squares(tensor: Tensor) -> float:
    flat = tensor if tensor.dtype is torch.float32 else _real_and_wide(tensor)
    flat = flat if flat.ndim == 1 else flat.flatten()
    return float(flat.dot(flat).item())


def _real_and_wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else as_real(tensor)
