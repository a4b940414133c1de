"""Named tensors, and the layout that says how each of a model's tensors is federated."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
import xxhash
from msgspec import Struct
from torch import Tensor

from fedcore.weights.mapped import is_mapped

__all__ = [
    "Layout",
    "Role",
    "Specs",
    "TensorSpec",
    "Weights",
    "apart",
    "is_plain",
    "raw_bytes",
    "weights_sha256",
]

Weights = dict[str, Tensor]
"""Tensors by name."""

Role = Literal["parameter", "buffer", "counter", "local"]
"""How a tensor is federated.

A "parameter" and a float "buffer" are averaged, and server optimizers touch only parameters. A
"counter" is an integer or bool buffer, and takes the clients' maximum. A "local" tensor stays with
each client, and the global weights hold only its starting value.
"""

ALIGNMENT = 64
"""As torch's own allocator has it. Some kernels round differently on other alignments."""

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


class TensorSpec(Struct, frozen=True):
    """The shape, the dtype's name and the role of a tensor, without its values."""

    shape: tuple[int, ...]
    dtype: str
    role: Role = "buffer"

    @classmethod
    def of(cls, tensor: Tensor, role: Role = "buffer") -> "TensorSpec":
        """Return the spec of this tensor."""
        return cls(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), role)

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype as torch's object."""
        return _DTYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        """The size of such a tensor in bytes."""
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def widened(self) -> "TensorSpec":
        """Return the spec of this tensor's differences and sums, which are float32 or wider."""
        dtype = {"float64": "float64", "complex128": "complex128"}.get(self.dtype)
        narrow = "complex64" if self.dtype.startswith("complex") else "float32"
        return TensorSpec(self.shape, dtype or narrow, self.role)

    def zeros(self, device: torch.device | str = "cpu") -> Tensor:
        """Return such a tensor, filled with zeros."""
        return torch.zeros(self.shape, dtype=self.torch_dtype, device=device)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Specs = dict[str, TensorSpec]
"""Tensors' specs by name."""


class Layout(Struct, frozen=True):
    """The tensors of a model that a federation holds, in the model's order."""

    tensors: Specs
    """The spec of each tensor that travels or stays local."""
    aliases: dict[str, str] = {}
    """Maps each further name of a tied tensor to the name that it travels under."""
    frozen: str = ""
    """A digest of the tensors that never travel, or "" if there are none."""
    renamed: dict[str, str] = {}
    """Maps a tensor's name to the one in the model's `state_dict`, where a hook changes it."""

    def having(self, *roles: Role) -> Specs:
        """Return the tensors that have one of these roles."""
        return {name: spec for name, spec in self.tensors.items() if spec.role in roles}

    def averaged(self) -> Specs:
        """Return the parameters and the float buffers."""
        return self.having("parameter", "buffer")

    def learnt(self) -> Specs:
        """Return the tensors that training is expected to change: the parameters, or the buffers if
        no parameter travels.
        """
        return self.having("parameter") or self.having("buffer", "counter")

    def deltas(self) -> Specs:
        """Return the specs of an update's difference from the global weights."""
        return {name: spec.widened() for name, spec in self.averaged().items()}

    def shared(self, weights: Mapping[str, Tensor]) -> Weights:
        """Return the weights without those that stay local."""
        return {n: weights[n] for n, spec in self.tensors.items() if spec.role != "local"}

    def difference(self, other: "Layout") -> str | None:
        """Describe the first way in which `other` differs from this layout, or return None."""
        for name, spec in self.tensors.items():
            found = other.tensors.get(name)
            if found is None:
                return f"tensor {name!r} is missing or frozen"
            if (found.shape, found.dtype) != (spec.shape, spec.dtype):
                return f"tensor {name!r} has shape and dtype {found}, not {spec}"
            if found.role != spec.role:
                return f"tensor {name!r} is a {found.role}, not a {spec.role}"
        if extra := [name for name in other.tensors if name not in self.tensors]:
            return f"tensor {extra[0]!r} is new"
        if other.aliases != self.aliases:
            return "other tensors are tied together"
        if other.frozen != self.frozen:
            return "the frozen tensors have other values (build the model from a fixed seed)"
        return None


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor holds ordinary numbers: it is no subclass, and neither sparse nor
    quantized.
    """
    return (
        type(tensor.data) is Tensor and tensor.layout is torch.strided and not tensor.is_quantized
    )


def raw_bytes(tensor: Tensor) -> memoryview:
    """The tensor's bytes in row-major order, without a copy where it is already so on the CPU."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not dense.numel():
        return memoryview(b"")
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as a view with a last axis of two; any other as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def apart(weights: Weights) -> Weights:
    """The weights as safetensors takes them: contiguous, and no two in the same memory."""
    found, seen = {}, set()
    for name, tensor in weights.items():
        storage = tensor.untyped_storage().data_ptr()
        found[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    return found


def privately_held(weights: Weights) -> Weights:
    """The weights, with a copy of each tensor that lies in another's memory, such as a worker's."""
    return {
        name: tensor
        if tensor.untyped_storage().resizable() or is_mapped(tensor)
        else tensor.clone()
        for name, tensor in weights.items()
    }


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Like `weights_sha256`, but quick enough for every round, and no proof against a forger."""
    return _digest(xxhash.xxh3_128(), weights)


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    """A digest of the names, dtypes, shapes and bytes, in the order of the names."""
    return _digest(hashlib.sha256(), weights)


def _digest(digest: Any, weights: Mapping[str, Tensor]) -> str:
    for name in sorted(weights):
        digest.update(f"{name}\0{TensorSpec.of(weights[name])}\0".encode())
        digest.update(raw_bytes(weights[name]))
    return str(digest.hexdigest())
