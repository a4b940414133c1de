"""An update as the named tensors that leave a client.

If no stage changes the update on the way, the trained weights travel in place of their difference
from the global weights, and the receiver subtracts. Their bits differ little from the global
weights', so the codec shrinks them far better than it could a difference.
"""

from collections.abc import Mapping

from torch import Tensor

from fedcore import codec
from fedcore.clients import ClientId
from fedcore.errors import InvalidUpdate
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.stage import Capability, Update, capabilities_of
from fedcore.weights import Specs, Weights, size_of
from fedcore.weights.mapped import in_pieces

__all__ = ["base_for", "from_tensors", "to_tensors"]

_PARTS = ("delta", "counters", "extras")
"""How the names of an upload's tensors begin. Trained weights go under "delta" too."""


def sends_deltas(terms: ProtocolConfig) -> bool:
    return Capability.SENDS in capabilities_of(*terms.stages)


def subtract(trained: Weights, start: Mapping[str, Tensor], deltas: Specs) -> Weights:
    """`trained - start` in the deltas' dtypes; in place where that is the dtype it has."""
    delta = {}
    for name, spec in deltas.items():
        tensor, dtype = trained[name], spec.torch_dtype
        delta[name] = tensor if tensor.dtype is dtype else tensor.to(dtype)
        for new, old in in_pieces(delta[name], start[name]):
            new.sub_(old)
    return delta


def to_tensors(update: Update) -> Weights:
    """Return an update's tensors, under names that begin with "delta/", "counters/" or
    "extras/".
    """
    parts = zip(
        _PARTS, (update.delta | update.trained, update.counters, update.extras), strict=True
    )
    return {f"{part}/{name}": tensor for part, tensors in parts for name, tensor in tensors.items()}


def from_tensors(
    terms: ProtocolConfig, client: ClientId, examples: int, tensors: Mapping[str, Tensor]
) -> Update:
    """Rebuild an update from `to_tensors`' result, or raise `InvalidUpdate` for a name of another
    form.
    """
    parts: dict[str, Weights] = {part: {} for part in _PARTS}
    seen: set[int] = set()
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        if part not in parts:
            raise InvalidUpdate(f"unexpected tensor {key!r:.100}")
        # The receiver works in place, so no two tensors may share memory.
        parts[part][name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    if not sends_deltas(terms):
        parts["trained"], parts["delta"] = parts["delta"], {}
    return Update(client=client, examples=examples, weight=examples, **parts)


def base_for(terms: ProtocolConfig, weights: Mapping[str, Tensor]) -> Weights | None:
    """Return the codec's `base` for the tensors of an update that started from these weights."""
    if sends_deltas(terms):
        return None
    return {f"delta/{name}": weights[name] for name in terms.layout.averaged()}


def size_as_sent(update: Update, terms: ProtocolConfig, weights: Mapping[str, Tensor]) -> int:
    if terms.measure_bytes:
        return len(codec.encode(to_tensors(update), base_for(terms, weights)))
    parts = (update.delta, update.trained, update.counters, update.extras)
    return size_of(tensor for part in parts for tensor in part.values())
