"""What all lossy stages share: which tensors they may touch, and error feedback."""

import math

import torch
from msgspec import structs
from torch import Tensor

from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.ports.stage import Capability, ClientContext, ReceiveContext, Stage, Update
from fedcore.settings.checks import make_plain
from fedcore.weights import Layout, TensorSpec, Weights

WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Lossy(Stage, frozen=True, kw_only=True):
    """Replaces some of an update's tensors with smaller ones.

    Buffers are left exact: an error in a running variance could make it negative.
    """

    capabilities = Capability.SENDS | Capability.RECEIVES

    error_feedback: bool = True
    """Keep what was lost, and add it to the client's next update (Seide et al., 2014; Karimireddy
    et al., 2019). The error is client state: it survives a restart, and is rolled back with a
    rejected update. It costs one float32 copy of the parameters for each client that has trained.
    Only the first stage of a list keeps an error."""

    def __post_init__(self) -> None:
        make_plain(self)
        if not isinstance(self.error_feedback, bool):
            raise InvalidInput(
                f"error_feedback must be True or False, not {self.error_feedback!r}."
            )

    def compress(self, tensors: Weights, visit: ClientContext) -> Weights:
        """New tensors that stand for these, under names that no model has."""
        raise NotImplementedError

    def restore(self, sent: Weights, layout: Layout) -> Weights:
        """Remove from `sent` what `compress` made, check it, and return what it stands for."""
        raise NotImplementedError

    def send(self, update: Update, visit: ClientContext) -> Update:
        buffers, parameters = visit.layout.having("buffer"), visit.layout.having("parameter")
        chosen = {n: t for n, t in update.delta.items() if t.dtype in WIDE and n not in buffers}
        chosen = {name: tensor for name, tensor in chosen.items() if tensor.numel()}
        # An earlier stage's output means other places each round, so its error cannot carry over.
        carried = [name for name in chosen if name in parameters] if self.error_feedback else []
        for name, error in visit.state.get("errors", {}).items():
            chosen[name] = chosen[name] + error.to(chosen[name].device)
        sent = self.compress(chosen, visit)
        if carried:
            arrives = self.restore(dict(sent), visit.layout)
            visit.state["errors"] = {name: chosen[name] - arrives[name] for name in carried}
        exact = {name: tensor for name, tensor in update.delta.items() if name not in chosen}
        return structs.replace(update, delta=exact | sent)

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        rest = dict(update.delta)
        restored = self.restore(rest, receipt.layout)
        if twice := restored.keys() & rest.keys():
            raise InvalidUpdate(f"tensor {min(twice)!r:.100} came both compressed and plain")
        delta = rest | restored
        in_order = {name: delta[name] for name in receipt.layout.tensors if name in delta}
        return structs.replace(update, delta=in_order | delta)


def take(sent: Weights, name: str, length: int, *dtypes: torch.dtype) -> Tensor:
    """Remove a vector from what a site sent, if it is as expected."""
    if name not in sent:
        raise InvalidUpdate(f"tensor {name!r:.100} is missing")
    tensor = sent.pop(name)
    if tensor.shape != (length,) or tensor.dtype not in dtypes:
        expected = TensorSpec((length,), str(dtypes[0]).removeprefix("torch."))
        raise InvalidUpdate(f"tensor {name!r:.100} is {TensorSpec.of(tensor)}, not {expected}")
    return tensor


def reals(tensor: Tensor) -> Tensor:
    """A vector of the tensor's real numbers, two for each complex one."""
    return tensor.reshape(-1).view(tensor.dtype.to_real())


def count_reals(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * (2 if dtype.is_complex else 1)


def from_reals(vector: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    vector = vector.to(dtype.to_real())
    return (torch.complex(vector[0::2], vector[1::2]) if dtype.is_complex else vector).view(shape)
