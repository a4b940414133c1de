"""Stages that round every value, tensor by tensor, and so can follow any other stage."""

import torch
from torch import Tensor

from fedcore import seeds
from fedcore.compression.lossy import WIDE, Lossy, count_reals, from_reals, reals
from fedcore.errors import InvalidUpdate
from fedcore.formats import identifier_of
from fedcore.ports.stage import ClientContext
from fedcore.weights import Layout, Weights


class Rounding(Lossy, frozen=True, kw_only=True):
    """Beside a tensor's parts goes an empty tensor of shape `(0, *shape)` and the same dtype.

    The layout cannot tell the receiver that much, since it may be an earlier stage's output.
    """

    def pack(self, name: str, values: Tensor, generator: torch.Generator) -> Weights:
        """The parts that stand for a vector, under names that extend `name`."""
        raise NotImplementedError

    def unpack(self, name: str, sent: Weights, length: int) -> Tensor:
        """Take the parts from `sent`. `length` is only a claim until they bear it out."""
        raise NotImplementedError

    def compress(self, tensors: Weights, visit: ClientContext) -> Weights:
        """Replace each tensor with the parts that `pack` makes of it."""
        seed = seeds.derive(visit.seed, "rounding", visit.round, visit.context.client)
        generators: dict[torch.device, torch.Generator] = {}
        sent: Weights = {}
        for name, tensor in tensors.items():
            if tensor.device not in generators:
                generators[tensor.device] = torch.Generator(tensor.device).manual_seed(seed)
            sent[self._prefix + name] = tensor.new_empty((0, *tensor.shape))
            sent |= self.pack(name, reals(tensor), generators[tensor.device])
        return sent

    def restore(self, sent: Weights, layout: Layout) -> Weights:
        """Take those parts from what was sent, and rebuild the tensors."""
        restored: Weights = {}
        for key in [key for key in sent if key.startswith(self._prefix)]:
            name, like = key.removeprefix(self._prefix), sent.pop(key)
            if like.shape[:1] != (0,) or like.dtype not in WIDE:
                raise InvalidUpdate(f"tensor {key!r:.100} does not describe a float tensor")
            shape = tuple(like.shape[1:])
            values = self.unpack(name, sent, count_reals(shape, like.dtype))
            restored[name] = from_reals(values, shape, like.dtype)
        return restored

    @property
    def _prefix(self) -> str:
        return f"{identifier_of(type(self))}:"
