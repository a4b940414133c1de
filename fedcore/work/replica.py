"""A worker's copy of the model, which forgets each client before the next.

A worker resets one model rather than building one for each client, and subtracts and sums in place.
So a client costs no allocation, and four passes over the weights: load, subtract, check and add.
`UpdateValidator.can_fuse` says when two passes will do.
"""

from collections.abc import Callable, Mapping

import torch
from msgspec import Struct
from torch import Tensor, nn

from fedcore.errors import InvalidUpdate
from fedcore.weights import Layout, Weights, torch_private
from fedcore.weights.devices import is_spread
from fedcore.weights.modules import named_tensors
from fedcore.work import dynamic
from fedcore.work.attributes import Attributes, same_values
from fedcore.work.frozen import FrozenTensors

_DERIVED = ("_orig", "_g")
"""Pruning and the older norms keep `weight` as an attribute, made from `weight_orig` or so."""


class Trained(Struct, frozen=True):
    """A model as a trainer left it."""

    tensors: Weights
    """Those of the layout. They may be changed in place."""
    dynamic: Weights
    frozen: list[str]
    """The parameters that were changed, and do not travel."""
    attributes: list[str]
    """What was changed outside the `state_dict`."""


class Replica:
    """The model that a worker's clients train in turn."""

    def __init__(
        self, build: Callable[[], nn.Module], layout: Layout, device: torch.device
    ) -> None:
        self._build = build
        self._layout = layout
        self._device = device
        self._used: bool
        self._sound: bool
        self._rebuild()

    def reset(
        self,
        weights: Mapping[str, Tensor],
        state: Weights,
        *,
        training: bool,
        loaded: Weights | None = None,
    ) -> None:
        """Make the model as it was handed in, but with these weights and this dynamic state.

        `loaded` are tensors from the last `trained` that have been given these weights since.
        """
        self.clean()
        self._weights, self._state = weights, state
        for name, data in self._data.items():
            if not loaded or loaded.get(name) is not data:
                data.copy_(weights[name])
        if state:
            dynamic.load(self.model, state)
        if not training:
            self.model.eval()

    def clean(self) -> None:
        """Reset everything but the values of the layout's tensors."""
        if self._used:
            self._undo()
        if not self._sound:
            self._rebuild()
        self._used = True

    def trained(self) -> Trained:
        """Collect what the trainer changed, and undo all of it but the values of the layout's
        tensors.
        """
        touched = self._attributes.touched()
        live, tensors = dict(named_tensors(self.model) if touched else self._named), {}
        state = dynamic.extra_state(self._extra) if self._extra else {}
        for name, data in self._data.items():
            if (tensor := live.pop(name, None)) is None:
                continue
            if _is_home(tensor, data):
                tensors[name] = data if data.is_cpu else data.to(self._device)  # If it is spread.
            elif name in self._buffers and (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
                tensors[name], state[name] = self._weights[name].clone(), tensor.detach().clone()
            else:  # A tensor that the trainer swapped in may be one that it goes on using.
                dense = torch.contiguous_format
                tensors[name] = tensor.detach().to(self._device, copy=True, memory_format=dense)
        frozen, changed = [], self._frozen.changed()
        for name, tensor in live.items():
            if name in self._layout.aliases:
                continue
            if (before := self._named.get(name)) is None and isinstance(tensor, nn.Parameter):
                raise InvalidUpdate(f"unexpected tensor {name!r}: the trainer added it")
            kept = before is tensor or (before is not None and same_values(before, tensor))
            if name in self._state or not kept or id(before) in changed:
                if isinstance(tensor, nn.Parameter):
                    frozen.append(name)
                else:
                    state[name] = tensor.detach().clone()
        paths = (
            [p for p, t in self._attributes.tensors.items() if id(t) in changed] if changed else []
        )
        paths += self._undo(changed, touched=touched)
        return Trained(tensors, state, frozen, [p for p in paths if self._is_state(p, live)])

    def _is_state(self, path: str, live: Weights) -> bool:
        """Whether a change at this path is lost: no cache, and saved in no other way."""
        path = path.replace("_orig_mod.", "")
        return not (
            path in live
            or any(path + suffix in self._named for suffix in ("", *_DERIVED))
            or any(word in path.lower() for word in ("cache", "config"))
            or any(path.startswith(prefix) for prefix, _ in self._extra)
        )

    def _undo(self, changed: set[int] | None = None, *, touched: bool = True) -> list[str]:
        """Put back all but the values of the layout's tensors, and return the paths that had
        changed.
        """
        changed = self._frozen.changed() if changed is None else changed
        paths, whole = self._attributes.undo(touched=touched)
        for tensor, data, requires_grad in self._homes:
            tensor.grad = None
            tensor.data = data
            tensor.requires_grad = requires_grad
            for hooks in torch_private.tensor_hooks(tensor):
                if hooks:
                    hooks.clear()
        for hooks, own in self._hooks:
            hooks.update(own)
        self._used = False
        self._sound = (
            self._frozen.restore(changed)
            and whole
            and torch_private.TRACKS_TENSORS
            and list(map(type, self._modules)) == self._classes
        )
        return paths

    def _rebuild(self) -> None:
        self.model = self._build()
        if not is_spread(self.model, self._device):
            self.model.to(self._device)
        if not self.model.training:  # Otherwise keep the modes as set, such as a frozen BatchNorm.
            self.model.train()
        self._named = dict(named_tensors(self.model))
        self.tensors = {name: self._named[name] for name in self._layout.tensors}
        self._data = {name: tensor.data for name, tensor in self.tensors.items()}
        self._buffers = self._layout.having("buffer", "counter")
        self._extra = dynamic.with_extra_state(self.model)
        self._modules = list(self.model.modules())
        self._classes = list(map(type, self._modules))
        self._attributes = Attributes(self.model)
        met = (*self._attributes.tensors.values(), *self.model.buffers(), *self._named.values())
        leaves = {id(t): t for t in met if t.is_leaf and not t.is_inference()}.values()
        self._homes = [(t, t.data, t.requires_grad) for t in leaves]
        self._hooks = [(h, dict(h)) for t in leaves for h in torch_private.tensor_hooks(t) if h]
        self._frozen = FrozenTensors(leaves, self.tensors.values())
        self._used, self._sound = False, True


def _is_home(tensor: Tensor, data: Tensor) -> bool:
    """Whether the tensor is still all of its own dense memory, and nothing else."""
    same = tensor.data_ptr() == data.data_ptr() and tensor.dtype is data.dtype
    return same and tensor.shape == data.shape and tensor.is_contiguous() and data.is_contiguous()
