"""Nested tensors and plain values as bytes, without pickle. Saved states have this form.

A state is one [codec][fedcore.codec] message. Its uint8 tensor "tree" holds a format byte and then
MessagePack. In that, None, a bool, a number, text and bytes stand for themselves, and anything else
is a list that starts with a tag.

Format 1, which server states have, has these tags:

- `["dict", [key, value], ...]`, and `["list", item, ...]`, as well as "tuple" and "set".
- `["int", hex digits]`, for an integer beyond 64 bits.
- `["tensor", name]`, with the name of another tensor of the message. "array" and "scalar" are the
  same for NumPy's values.

Format 2, which client states have, also keeps exact types and devices:

- `["Counter", inner]`, as well as "OrderedDict", "frozenset" and "Size", where `inner` is the value
  as a dict, list or tuple of format 1.
- `["deque", maxlen, inner]`, `["defaultdict", factory's name, inner]` and
  `["namedtuple", name, fields, inner]`.
- A tensor's name may be followed by whether it is a parameter, whether it needs a gradient, and
  whether it was on an accelerator.
"""

from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import MsgspecError, msgpack
from torch import Tensor, nn

from fedcore import codec
from fedcore.errors import CodecError, InvalidInput, NewerFormat
from fedcore.weights import Weights, raw_bytes

__all__ = ["flatten", "pack", "unflatten", "unpack"]

_FORMAT = 2
"""Format 2 adds the tags that keep exact types and devices. Only `exact` writes it."""
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, Counter)}


def pack(state: Any, *, exact: bool = False) -> bytes:
    """Encode a state as bytes.

    If `exact`, every part comes back with its own type and device, or is refused now. If not, any
    mapping comes back as a dict, and a subclass as its base.
    """
    return codec.encode(flatten(state, exact=exact))


def unpack(data: bytes, device: torch.device | None = None) -> Any:
    """The inverse of `pack`. There is no size limit, so this is not for a stranger's bytes."""
    return unflatten(codec.decode(data, max_bytes=None), device)


def flatten(state: Any, *, exact: bool = False) -> Weights:
    """Give the named tensors that `pack` encodes."""
    writer = _StateWriter(exact)
    tree = bytes([_FORMAT if exact else 1]) + msgpack.encode(writer.tag(state, "state"))
    return {"tree": torch.frombuffer(bytearray(tree), dtype=torch.uint8), **writer.tensors}


def unflatten(tensors: Mapping[str, Tensor], device: torch.device | None = None) -> Any:
    """Rebuild a state from `flatten`'s tensors. Those of an accelerator go to `device`."""
    try:
        tree = raw_bytes(tensors["tree"])
        if tree[0] > _FORMAT:
            raise NewerFormat(f"This state has format {tree[0]}. Upgrade fedcore to read it.")
        return _StateReader(tensors, device).untag(msgpack.decode(tree[1:]))
    except NewerFormat:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError, MsgspecError) as error:
        raise CodecError(f"These tensors are not a saved state: {error!r}") from error


class _StateWriter:
    def __init__(self, exact: bool) -> None:
        self.tensors: Weights = {}
        self._exact = exact

    def tag(self, value: Any, path: str) -> Any:
        """Scalars stay as they are; all else becomes a list that starts with its type's tag."""
        if type(value) is int and not -(2**63) <= value < 2**64:
            return ["int", hex(value)]
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if isinstance(value, Tensor):
            traits = [isinstance(value, nn.Parameter), value.requires_grad, not value.is_cpu]
            return ["tensor", self._kept(value.detach()), *traits * (self._exact and any(traits))]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            name = self._kept(torch.from_numpy(np.array(value, order="C")))
            return ["array" if isinstance(value, np.ndarray) else "scalar", name]
        if isinstance(value, Mapping):
            pairs = ((key, item, f"{path}[{key!r}]") for key, item in value.items())
            node = ["dict", *([self.tag(k, at), self.tag(v, at)] for k, v, at in pairs)]
        elif isinstance(value, list | tuple | set) or (
            self._exact and isinstance(value, deque | frozenset)
        ):
            base = next((kind for kind in (tuple, set) if isinstance(value, kind)), list)
            node = [base.__name__, *(self.tag(v, f"{path}[{i}]") for i, v in enumerate(value))]
        else:
            raise _refusal(value, path)
        if not self._exact or type(value) in (dict, list, tuple, set):
            return node
        return [*_exact_type(value, path), node]

    def _kept(self, tensor: Tensor) -> str:
        self.tensors[name := str(len(self.tensors))] = tensor
        return name


def _exact_type(value: Any, path: str) -> list[Any]:
    kind = type(value)
    if kind in (Counter, OrderedDict, frozenset, torch.Size):
        return [kind.__name__]
    if kind is deque:
        return ["deque", value.maxlen]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", value.default_factory.__name__]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", kind.__name__, list(kind._fields)]
    raise _refusal(value, path)


def _refusal(value: Any, path: str) -> InvalidInput:
    return InvalidInput(
        f"{path} is a {type(value).__name__}, which cannot be saved. Keep tensors, arrays, "
        "numbers, text and bytes, in dicts, lists and tuples; for an optimizer, its state_dict()."
    )


class _StateReader:
    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device | None) -> None:
        self._tensors = tensors
        self._device = device
        self._addresses: set[int] = set()

    def untag(self, node: Any) -> Any:
        match node:
            case ["tensor", name]:
                return self._taken(name)
            case ["tensor", name, parameter, requires_grad, accelerated]:
                tensor = self._taken(name).to(self._device if accelerated else None)
                return (nn.Parameter(tensor, False) if parameter else tensor).requires_grad_(
                    requires_grad
                )
            case ["array" | "scalar" as tag, name]:
                return self._taken(name).numpy()[... if tag == "array" else ()]
            case ["int", digits]:
                return int(digits, 16)
            case ["dict", *pairs]:
                return {self.untag(key): self.untag(value) for key, value in pairs}
            case ["list" | "tuple" | "set" as tag, *items]:
                return {"list": list, "tuple": tuple, "set": set}[tag](map(self.untag, items))
            case ["deque", limit, inner]:
                return deque(self.untag(inner), limit)
            case ["defaultdict", factory, inner]:
                return defaultdict(_FACTORIES[factory], self.untag(inner))
            case ["namedtuple", name, fields, inner]:
                return tuple.__new__(_named_tuple(name, tuple(fields)), self.untag(inner))
            case [tag, inner]:
                kinds = (Counter, OrderedDict, frozenset, torch.Size)
                return {kind.__name__: kind for kind in kinds}[tag](self.untag(inner))
            case list():
                raise ValueError(f"unknown tag {node[:1]!r:.50}")
        return node

    def _taken(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor.data_ptr() in self._addresses:  # The codec keeps ties, but a state has none.
            tensor = tensor.clone()
        self._addresses.add(tensor.data_ptr())
        return tensor


def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The newest class of that name and those fields in this process, or else one like it."""
    known: list[Any] = [tuple, *tuple.__subclasses__()]
    known += [
        child for kind in known[1:] if hasattr(kind, "_fields") for child in kind.__subclasses__()
    ]
    same = [k for k in known if k.__name__ == name and getattr(k, "_fields", None) == fields]
    return same[-1] if same else namedtuple(name, fields)
