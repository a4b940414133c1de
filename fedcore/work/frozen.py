"""Watching the tensors of a worker's model that do not travel."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn

from fedcore.weights import is_plain, torch_private
from fedcore.work.attributes import same_values

_COPIED_BYTES = 16 << 20
_SAMPLE = 1024


class FrozenTensors:
    """Small ones are compared with a copy. Larger ones, such as a base that workers share, are
    watched by their version, and by a sample of their values for writes through `.data`."""

    def __init__(self, tensors: Iterable[Tensor], travelling: Iterable[Tensor]) -> None:
        spans: dict[int, list[range]] = defaultdict(list)
        for tensor in (travelling := list(travelling)):
            spans[_storage_address(tensor)].append(_span(tensor))

        def follows(tensor: Tensor) -> bool:
            """A view of a federated tensor changes with it."""
            others = spans.get(_storage_address(tensor), ()) if is_plain(tensor) else ()
            return any(torch_private.address_of(tensor) in span for span in others)

        ids, room = set(map(id, travelling)), _COPIED_BYTES
        staying = (tensor for tensor in tensors if id(tensor) not in ids and not follows(tensor))
        self._copied: list[tuple[Tensor, Tensor]] = []
        self._watched: list[tuple[Tensor, int, Tensor | None]] = []
        for tensor in sorted(staying, key=lambda t: (isinstance(t, nn.Parameter), t.numel())):
            if is_plain(tensor) and tensor.nbytes <= room and 0 not in tensor.stride():
                self._copied.append((tensor, tensor.data.clone()))
                room -= tensor.nbytes
            else:
                sample = _sample(tensor).clone() if is_plain(tensor) else None
                self._watched.append((tensor, torch_private.version_of(tensor), sample))

    def changed(self) -> set[int]:
        """The ids of those that have other values now."""
        found = {id(t) for t, original in self._copied if not same_values(original, t.data)}
        return found | {
            id(tensor)
            for tensor, version, sample in self._watched
            if torch_private.version_of(tensor) != version
            or (sample is not None and not same_values(sample, _sample(tensor)))
        }

    def restore(self, changed: set[int]) -> bool:
        """False if one of them has no copy, so that the model must be built again."""
        if not changed:
            return True
        for tensor, original in self._copied:
            if id(tensor) in changed:
                tensor.data.copy_(original)
        return not any(id(tensor) in changed for tensor, _, _ in self._watched)


def _storage_address(tensor: Tensor) -> int:
    return torch_private.address_of(tensor) - int(tensor.storage_offset()) * tensor.itemsize


def _span(tensor: Tensor) -> range:
    return range(start := torch_private.address_of(tensor), start + tensor.nbytes)


def _sample(tensor: Tensor) -> Tensor:
    """The same places in any memory format, and never a copy."""
    data = tensor.data
    side = max(round(_SAMPLE ** (1 / max(data.ndim, 1))), 2)
    return data[tuple(slice(None, None, max(size // side, 1)) for size in data.shape)]
