"""Updates as small integers, block by block."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcore.compression.lossy import take
from fedcore.compression.rounding import Rounding
from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.formats import identifier
from fedcore.settings.checks import whole_number
from fedcore.weights import Weights


@identifier("Quantize")
class Quantize(Rounding, frozen=True):
    """Sends 8-bit or 4-bit integers, rounded at random and without bias.

    This is QSGD (Alistarh et al., 2017) in the max norm. The `2**bits - 1` levels are spread evenly
    over a block's largest magnitude, which is sent in 16 bits. The random draws follow from the
    seed, the round and the client.
    """

    bits: Literal[4, 8] = 8
    """The bits for each value."""
    block: int = 128
    """How many values share a scale."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.bits) is not int or self.bits not in (4, 8):
            raise InvalidInput(f"bits must be 4 or 8, not {self.bits!r}. For 16, use Half().")
        whole_number("block", self.block, at_least=1)

    def pack(self, name: str, values: Tensor, generator: torch.Generator) -> Weights:
        """Turn one tensor's values, as a vector, into codes and scales."""
        blocks = self._blocks(values.float())
        scales = _rounded_up(blocks.abs().amax(dim=1))
        levels = blocks / scales.float().where(scales > 0, 1).unsqueeze(1) * self._top
        below = levels.floor()
        chance = torch.rand(levels.shape, generator=generator, device=levels.device)
        codes = (below + (chance < levels - below) + self._top).to(torch.uint8).view(-1)
        codes = codes[: len(values)]
        if self.bits == 4:
            codes = pad(codes, (0, len(codes) % 2))
            codes = codes[0::2] | (codes[1::2] << 4)
        return {f"codes:{name}": codes, f"scales:{name}": scales}

    def unpack(self, name: str, sent: Weights, length: int) -> Tensor:
        """Take a tensor's codes and scales from what was sent, check them and decode them."""
        codes = take(sent, f"codes:{name}", -(-length * self.bits // 8), torch.uint8)
        scales = take(sent, f"scales:{name}", -(-length // self.block), torch.bfloat16).float()
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=1).view(-1)[:length]
        if not length or codes.max() > 2 * self._top:
            raise InvalidUpdate(f"tensor {name!r:.100} has no valid {self.bits}-bit codes")
        if not (scales.isfinite() & (scales >= 0)).all():
            raise InvalidUpdate(f"tensor {name!r:.100} has a negative or non-finite scale")
        blocks = self._blocks(codes).float().sub_(self._top).div_(self._top)
        return blocks.mul_(scales.unsqueeze(1)).view(-1)[:length]

    @property
    def _top(self) -> int:
        """The highest level; the lowest is its negative."""
        return (1 << (self.bits - 1)) - 1

    def _blocks(self, vector: Tensor) -> Tensor:
        block = min(self.block, len(vector))
        return pad(vector, (0, -len(vector) % block)).view(-1, block)


def _rounded_up(magnitudes: Tensor) -> Tensor:
    """To bfloat16, the top half of a float32. Rounding down would clip, and so add a bias."""
    return ((magnitudes.view(torch.int32) + 0xFFFF) >> 16).to(torch.int16).view(torch.bfloat16)
