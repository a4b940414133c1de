"""The tensors that a message is decoded into, each allocated only when its data arrives."""

from collections.abc import Collection

import torch
from torch import Tensor

from fedcore.codec.dtypes import TORCH_WORD
from fedcore.codec.header import Entry
from fedcore.codec.layout import SMALL_BYTES
from fedcore.codec.memory import Slabs
from fedcore.errors import CodecError


class Targets:
    def __init__(self, entries: list[Entry], wanted: Collection[int], device: torch.device) -> None:
        self._entries = entries
        self._wanted = wanted
        self._device = device
        self._slabs = Slabs(sum(entries[position].nbytes for position in wanted))
        self._words: dict[int, Tensor] = {}

    def words(self, position: int) -> Tensor | None:
        """The flat words of a tensor, or None if it was not asked for."""
        if position in self._wanted and position not in self._words:
            self._words[position] = self._allocate(self._entries[position])
        return self._words.get(position)

    def tensor(self, position: int) -> Tensor:
        entry = self._entries[position]
        if not entry.nbytes:
            return torch.empty(entry.shape, dtype=entry.kind.dtype, device=self._device)
        # Detached, so that autograd does not take it for a view.
        return self._words[position].view(entry.kind.dtype).view(entry.shape).detach()

    def _allocate(self, entry: Entry) -> Tensor:
        nbytes, width = entry.nbytes, entry.kind.width
        try:
            if nbytes < SMALL_BYTES or self._device.type != "cpu":
                return torch.empty(nbytes // width, dtype=TORCH_WORD[width], device=self._device)
            return torch.frombuffer(self._slabs.take(nbytes), dtype=TORCH_WORD[width])
        except (MemoryError, torch.OutOfMemoryError):
            raise CodecError(
                f"There is no memory for the {nbytes:,} bytes of {entry.name!r:.80}. "
                "Free some, or read fewer tensors with names=."
            ) from None
