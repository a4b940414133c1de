"""A worker's copy of the model, which forgets each client before the next."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedcore.errors import InvalidUpdate
from fedcore.weights import Layout, Weights, is_plain, torch_private
from fedcore.weights.modules import named_tensors

# Tensors that do not travel are restored from a copy, up to this many bytes of them. Larger ones,
# such as a frozen base that workers share, are only watched.
_RESTORED_BYTES = 16 << 20


class Replica:
    """Resetting one model costs microseconds, where building one for each client would not."""

    def __init__(
        self, build: Callable[[], nn.Module], layout: Layout, device: torch.device
    ) -> None:
        self._build = build
        self._layout = layout
        self._device = device
        self._rebuild()

    def reset(
        self, weights: Mapping[str, Tensor], *, training: bool, loaded: Weights | None = None
    ) -> None:
        """Make the model as it was handed in, but with these weights and no gradients.

        `loaded` are tensors from the last `trained` that have been given these weights since.
        """
        if (
            not torch_private.TRACKS_TENSORS
            or list(map(type, self._modules)) != self._classes
            or (
                self._watched
                and any(torch_private.version_of(t) != version for t, version in self._watched)
            )
        ):
            self._rebuild()
        self._restore_attributes()
        for tensor, data, requires_grad in self._homes:
            tensor.grad = None
            tensor.data = data
            tensor.requires_grad = requires_grad
            for hooks in torch_private.tensor_hooks(tensor) if torch_private.TRACKS_TENSORS else ():
                if hooks:
                    hooks.clear()
        for data, original in self._restored:
            data.copy_(original)
        for name, data in self._data.items():
            if not loaded or self._entangled or loaded.get(name) is not data:
                data.copy_(weights[name])
        if not training:
            self.model.eval()

    def trained(self) -> Weights:
        """The federated tensors as the trainer left them. They may be changed in place."""
        live = dict(named_tensors(self.model))
        if extra := live.keys() - self._names:
            raise InvalidUpdate(f"unexpected tensor {min(extra)!r}: the trainer added it")
        found = {}
        for name, data in self._data.items():
            if name in live:
                tensor = live[name]
                if _is_home(tensor, data):
                    found[name] = data
                else:  # A tensor that the trainer swapped in may be one that it goes on using.
                    dense = torch.contiguous_format
                    found[name] = tensor.detach().to(self._device, copy=True, memory_format=dense)
        return found

    def _rebuild(self) -> None:
        self.model = self._build().to(self._device)
        if not self.model.training:  # Otherwise keep the modes as set, such as a frozen BatchNorm.
            self.model.train()
        live = dict(named_tensors(self.model))
        self.tensors = {name: live[name] for name in self._layout.tensors}
        self._names = set(live)
        self._data = {name: tensor.data for name, tensor in self.tensors.items()}

        self._modules = modules = list(self.model.modules())
        self._classes = list(map(type, modules))
        attributes = [value for module in modules for value in vars(module).values()]
        containers: list[Any] = [vars(module) for module in modules]
        containers += [value for value in attributes if isinstance(value, dict | list | set)]
        self._empty: list[Any] = [container for container in containers if not container]
        self._filled: list[Any] = [(each, each.copy()) for each in containers if each]

        loose = [value for value in attributes if isinstance(value, Tensor) and value.is_leaf]
        everything = {id(t): t for t in (*self.model.buffers(), *loose, *self.model.parameters())}
        self._homes = [(t, t.data, t.requires_grad) for t in everything.values()]
        travelling = {tensor.data_ptr() for tensor in self.tensors.values()}
        self._guard(
            [t for t in everything.values() if not is_plain(t) or t.data_ptr() not in travelling]
        )
        homes = {data.untyped_storage().data_ptr() for data in self._data.values()}
        # Restoring a view of a federated tensor writes into that tensor too.
        self._entangled = any(t.untyped_storage().data_ptr() in homes for t, _ in self._restored)

    def _guard(self, staying: list[Tensor]) -> None:
        self._restored: list[tuple[Tensor, Tensor]] = []
        self._watched: list[tuple[Tensor, int]] = []
        room = _RESTORED_BYTES
        for tensor in sorted(staying, key=lambda t: (isinstance(t, nn.Parameter), t.numel())):
            size = tensor.numel() * tensor.element_size()
            if size <= room and is_plain(tensor) and 0 not in tensor.stride():
                self._restored.append((tensor.data, tensor.data.clone()))
                room -= size
            elif not tensor.is_inference():
                self._watched.append((tensor, torch_private.version_of(tensor)))

    def _restore_attributes(self) -> None:
        """Undo changes to modes, hooks, submodules and plain attributes."""
        if any(self._empty):
            for container in self._empty:
                container.clear()
        for container, original in self._filled:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(original)


def _is_home(tensor: Tensor, data: Tensor) -> bool:
    """Whether the tensor is still all of its own dense memory, and nothing else."""
    same = tensor.data_ptr() == data.data_ptr() and tensor.dtype is data.dtype
    return same and tensor.shape == data.shape and tensor.is_contiguous() and data.is_contiguous()
