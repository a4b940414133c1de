"""An update as one vector of 64-bit words, whose sum modulo 2**64 is the sum of the updates.

The words are: a 1, which checks the unmasking; the weight; the weighted delta; and other stages'
extras, in the order of their names. Floats are in fixed point, and integers are as they are.
"""

import math

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from fedcore.errors import InvalidInput, InvalidUpdate, RoundAborted
from fedcore.ports.stage import Total, Update
from fedcore.privacy.primitives import Words
from fedcore.weights import Specs, TensorSpec, Weights, as_real

_HEADER = 2
_FEWEST_FRACTION_BITS = 16
_CHUNK = 1 << 16


class FixedPoint(Struct, frozen=True, kw_only=True):
    clients: int
    max_value: float
    max_examples: int

    def __post_init__(self) -> None:
        if self.fraction_bits < _FEWEST_FRACTION_BITS:
            raise InvalidInput(
                f"64 bits cannot hold a sum over {self.clients:,} clients, each with up to "
                f"{self.max_examples:,} examples and values up to {self.max_value:g}, and keep "
                f"{_FEWEST_FRACTION_BITS} bits after the point. Lower SecureAggregation's "
                "max_value or max_examples."
            )

    @property
    def fraction_bits(self) -> int:
        """The most with which the sum stays below 2**63, even if every value is at its limit."""
        return 63 - (self.clients * self._largest).bit_length()

    @property
    def _largest(self) -> int:
        return math.ceil(self.max_value) * self.max_examples

    def encode(self, update: Update, deltas: Specs) -> Words:
        """Rounds towards zero, so that a clipped update stays within its norm."""
        if update.weight > self.max_examples:
            raise InvalidUpdate(
                f"it has more than max_examples={self.max_examples:,} examples, which is out of "
                "SecureAggregation's range. Raise max_examples"
            )
        unit = 2.0**self.fraction_bits
        parts = [(n, update.delta[n], update.weight * unit, self.max_value) for n in deltas]
        parts += [(n, update.extras[n], unit, self._largest) for n in sorted(update.extras)]
        extras = {name: TensorSpec.of(tensor) for name, tensor in update.extras.items()}
        words = torch.empty(word_count(deltas, extras), dtype=torch.int64)
        words[0], words[1], start = 1, int(update.weight * unit), _HEADER
        for name, tensor, scale, limit in parts:
            for values in as_real(tensor.detach().cpu()).reshape(-1).split(_CHUNK):
                if values.is_floating_point():
                    values = self._scaled(name, values, scale, limit)
                words[start : start + len(values)] = values
                start += len(values)
        return words.numpy().view(np.uint64)

    def decode(
        self, words: Words, clients: tuple[int | str, ...], deltas: Specs, extras: Specs
    ) -> Total:
        signed = torch.from_numpy(words.view(np.int64))
        if signed[0] != len(clients) or signed[1] < 0:
            raise RoundAborted(
                "The masks did not cancel: a client sent a damaged share or a damaged update."
            )
        step, start = 2.0**-self.fraction_bits, _HEADER
        delta: Weights = {}
        summed_extras: Weights = {}
        for tensors, specs in ((delta, deltas.items()), (summed_extras, sorted(extras.items()))):
            for name, spec in specs:
                tensors[name] = spec.zeros()
                for values in as_real(tensors[name]).view(-1).split(_CHUNK):
                    part = signed[start : start + len(values)]
                    values.copy_(part.double().mul_(step) if values.is_floating_point() else part)
                    start += len(values)
        weight = int(signed[1]) * step
        return Total(delta=delta, weight=weight, clients=clients, extras=summed_extras)

    def _scaled(self, name: str, values: Tensor, scale: float, limit: float) -> Tensor:
        values = values.to(torch.float64, copy=True)
        # The value itself is not named: this message goes to the server.
        if len(values) and not all(abs(float(end)) <= limit for end in values.aminmax()):
            raise InvalidUpdate(
                f"tensor {name!r} has values out of SecureAggregation's range of ±{limit:g}. "
                "Clip the updates, or raise max_value"
            )
        return values.mul_(scale)


def word_count(deltas: Specs, extras: Specs) -> int:
    specs = (*deltas.values(), *extras.values())
    return _HEADER + sum(math.prod(s.shape) * (1 + s.torch_dtype.is_complex) for s in specs)
