"""Nested tensors and plain values as bytes, without pickle.

A state is one codec container. Its tensor "tree" holds a format byte and then MessagePack, in
which each tensor stands as the name of another tensor of the container.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import MsgspecError, msgpack
from torch import Tensor

from fedcore import codec
from fedcore.errors import CodecError, InvalidInput, NewerFormat
from fedcore.weights import Weights, raw_bytes

__all__ = ["flatten", "pack", "unflatten", "unpack"]

_FORMAT = 1


def pack(state: Any) -> bytes:
    return codec.encode(flatten(state))


def unpack(data: bytes) -> Any:
    """The inverse of `pack`. There is no size limit, so this is not for a stranger's bytes."""
    return unflatten(codec.decode(data, max_bytes=None))


def flatten(state: Any) -> Weights:
    tensors: Weights = {}
    tree = bytes([_FORMAT]) + msgpack.encode(_tag(state, tensors, "state"))
    return {"tree": torch.frombuffer(bytearray(tree), dtype=torch.uint8), **tensors}


def unflatten(tensors: Mapping[str, Tensor]) -> Any:
    try:
        tree = raw_bytes(tensors["tree"])
        if tree[0] > _FORMAT:
            raise NewerFormat(f"This state has format {tree[0]}. Upgrade fedcore to read it.")
        return _untag(msgpack.decode(tree[1:]), tensors, set())
    except (KeyError, IndexError, TypeError, MsgspecError) as error:
        raise CodecError(f"These tensors are not a saved state: {error!r}") from error


def _tag(value: Any, tensors: Weights, path: str) -> Any:
    """Scalars stay as they are; all else becomes a list that starts with its type's tag."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach()
        return ["tensor", name]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tensors[name := str(len(tensors))] = torch.from_numpy(np.array(value, order="C"))
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]
    if type(value) is int and not -(2**63) <= value < 2**64:
        return ["int", hex(value)]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        pairs = ((key, item, f"{path}[{key!r}]") for key, item in value.items())
        return ["dict", *([_tag(k, tensors, at), _tag(v, tensors, at)] for k, v, at in pairs)]
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            items = (_tag(item, tensors, f"{path}[{i}]") for i, item in enumerate(value))
            return [kind.__name__, *items]
    raise InvalidInput(
        f"{path} is a {type(value).__name__}, which cannot be saved. Keep tensors, arrays, "
        "numbers, text and bytes, in dicts, lists and tuples; for an optimizer, its state_dict()."
    )


def _untag(node: Any, tensors: Mapping[str, Tensor], storages: set[int]) -> Any:
    if not isinstance(node, list):
        return node
    tag, *rest = node
    if tag in ("tensor", "array", "scalar"):
        tensor = tensors[rest[0]]
        if tensor.data_ptr() in storages:  # The codec keeps ties, but a state's parts are separate.
            tensor = tensor.clone()
        storages.add(tensor.data_ptr())
        return tensor if tag == "tensor" else tensor.numpy()[... if tag == "array" else ()]
    if tag == "int":
        return int(rest[0], 16)
    if tag == "dict":
        return {_untag(k, tensors, storages): _untag(v, tensors, storages) for k, v in rest}
    kind = {"list": list, "tuple": tuple, "set": set}[tag]
    return kind(_untag(item, tensors, storages) for item in rest)
