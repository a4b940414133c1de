"""A model that is only arrays, in dicts, lists and tuples: NumPy's, JAX's or Keras's weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.errors import InvalidInput
from fedcore.ports.model import ModelHolder

Path = tuple[Any, ...]

_NUMBERS = (bool, int, float, complex)


class ArrayModel(ModelHolder):
    """Each array is a tensor that is named by its keys, as in `dense.kernel`."""

    def __init__(self, tree: Any) -> None:
        super().__init__()
        self._names: dict[Path, str] = {}
        self._forms = _mapped(tree, lambda path, leaf: _form_of(leaf))
        for path, leaf in _leaves(tree):
            self._names[path] = self._register(path, _tensor(path, leaf))
        if not self._names:
            raise InvalidInput("The model holds no array. Pass, say, {'w': numpy.zeros(3)}.")

    def held(self) -> Any:
        """Return the arrays as copies, which the user's code may change and keep."""
        tensors = self.state_dict()

        def copy(path: Path, form: str) -> Any:
            tensor = tensors[self._names[path]].clone()
            if form == "tensor":
                return tensor
            return tensor.item() if form == "number" else tensor.numpy(force=True)

        return _mapped(self._forms, copy)

    def hold(self, model: Any) -> None:
        tensors, given = self.state_dict(), dict(_leaves(model))
        for path in given.keys() ^ self._names.keys():
            raise InvalidInput(
                f"The array {_shown(path)} is {'new' if path in given else 'missing'}. "
                "Keep the keys that the model was given with."
            )
        for path, name in self._names.items():
            own, new = tensors[name], _tensor(path, given[path])
            if new.shape != own.shape:
                raise InvalidInput(
                    f"The array {_shown(path)} has the shape {tuple(new.shape)}, but the model was "
                    f"given with {tuple(own.shape)}. Keep each array's shape."
                )
            if not torch.can_cast(new.dtype, own.dtype):
                raise InvalidInput(
                    f"The array {_shown(path)} is {_dtype(new)}, but the model was given with "
                    f"{_dtype(own)}. Start it in the type that it ends in: 0.0, say, and not 0."
                )
            own.copy_(new)

    def take_from(self, value: Any) -> tuple[bool, Any]:
        """Hold `value` if it is meant as this model. Returns whether it was, and what else it
        has: a dict may have metrics beside the arrays."""
        rest = None
        if isinstance(self._forms, Mapping):
            if not isinstance(value, Mapping):
                return False, value
            own = {key: item for key, item in value.items() if key in self._forms}
            # Single numbers under some of the model's keys are metrics.
            meant = len(own) == len(self._forms) or any(_ndim(x) for _, x in _leaves(own))
            value, rest = own, {key: item for key, item in value.items() if key not in own}
        else:
            meant = {path for path, _ in _leaves(value)} == self._names.keys() and all(
                _ndim(leaf) == self.state_dict()[self._names[path]].ndim
                for path, leaf in _leaves(value)
            )
        if not meant:
            return False, value if rest is None else value | rest
        self.hold(value)
        return True, rest or None

    def _register(self, path: Path, tensor: Tensor) -> str:
        """A key that a module has as an attribute, such as "type", gets a "_"."""
        keys = [part or "_" for key in path or ["array"] for part in str(key).split(".")]
        layer: nn.Module = self
        for place, key in enumerate(keys):
            last = place == len(keys) - 1
            while hasattr(layer, key) and (last or type(getattr(layer, key)) is not nn.Module):
                key += "_"
            keys[place] = key
            if not last:
                if not hasattr(layer, key):
                    layer.add_module(key, nn.Module())
                layer = layer.get_submodule(key)
            elif tensor.is_floating_point() or tensor.is_complex():
                layer.register_parameter(key, nn.Parameter(tensor))
            else:
                layer.register_buffer(key, tensor)
        return ".".join(keys)


def is_tree(model: Any) -> bool:
    return isinstance(model, Mapping | list | tuple) or hasattr(model, "__array__")


def _leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(item, (*path, key))
    elif tree is not None:
        yield path, tree


def _mapped(tree: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(tree, Mapping):
        return {key: _mapped(item, function, (*path, key)) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_mapped(item, function, (*path, key)) for key, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(path, tree)


def _form_of(leaf: Any) -> str:
    return "tensor" if isinstance(leaf, Tensor) else "number" if type(leaf) in _NUMBERS else "array"


def _ndim(leaf: Any) -> int:
    return len(getattr(leaf, "shape", ()))


def _tensor(path: Path, leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    try:
        return torch.from_numpy(np.array(leaf, order="C"))
    except (TypeError, ValueError):
        raise InvalidInput(
            f"The model's {_shown(path)} is a {getattr(leaf, 'dtype', type(leaf).__name__)}, and "
            "not an array of one of NumPy's own number types. Pass anything else in config=."
        ) from None


def _shown(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path) or "value"


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
