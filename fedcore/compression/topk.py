"""Updates as their largest values alone."""

import torch

from fedcore.compression.lossy import Lossy, count_reals, from_reals, reals, take
from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.formats import identifier
from fedcore.ports.stage import ClientContext
from fedcore.settings.checks import number
from fedcore.weights import Layout, Specs, Weights

_GAPS, _VALUES = "TopK:gaps", "TopK:values"


@identifier("TopK")
class TopK(Lossy, frozen=True):
    """Sends only the largest changes (Aji and Heafield, 2017; Stich et al., 2018).

    Their positions go as gaps, which the codec shrinks well. It must come first in a list; put
    `Quantize` or `Half` after it to shrink the values too.
    """

    fraction: float = 0.01
    """The share of all the parameters' changes to send, by magnitude."""

    def __post_init__(self) -> None:
        super().__post_init__()
        number("fraction", self.fraction, above=0, at_most=1)

    def compress(self, tensors: Weights, visit: ClientContext) -> Weights:
        """Replace the parameters' changes with the largest values and their gaps."""
        specs = _parameters(visit.layout)
        if tensors.keys() != specs.keys():
            raise InvalidInput("TopK needs the whole update. Put it first in compression=.")
        if not specs:
            return {}
        vector = torch.cat([reals(tensors[name]).to(visit.context.device) for name in specs])
        largest = vector.abs().topk(self._count(len(vector)), sorted=False)
        positions = largest.indices.sort().values
        gaps = positions.diff(prepend=positions.new_full((1,), -1))
        return {_GAPS: gaps.to(_gap_dtype(len(vector))), _VALUES: vector[positions]}

    def restore(self, sent: Weights, layout: Layout) -> Weights:
        """Take those from what was sent, check them, and rebuild the tensors with zeros between."""
        if not (specs := _parameters(layout)):
            return {}
        lengths = [count_reals(spec.shape, spec.torch_dtype) for spec in specs.values()]
        total = sum(lengths)
        gaps = take(sent, _GAPS, self._count(total), _gap_dtype(total))
        values = take(sent, _VALUES, len(gaps), torch.float32, torch.float64)
        positions = gaps.cumsum(0) - 1
        # Bounding each gap too keeps a sum that wrapped around from passing.
        if gaps.min() < 1 or gaps.max() > total or positions.max() >= total:
            raise InvalidUpdate("its top-k positions repeat or lie outside the model")
        vector = values.new_zeros(total)
        vector[positions] = values
        return {
            name: from_reals(part, spec.shape, spec.torch_dtype)
            for (name, spec), part in zip(specs.items(), vector.split(lengths), strict=True)
        }

    def _count(self, total: int) -> int:
        return max(1, round(self.fraction * total))


def _parameters(layout: Layout) -> Specs:
    specs = layout.having("parameter")
    return {name: spec.widened() for name, spec in specs.items() if all(spec.shape)}


def _gap_dtype(total: int) -> torch.dtype:
    return torch.int32 if total < 2**31 else torch.int64
