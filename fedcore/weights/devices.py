"""What differs between devices. MPS, for one, has no float64, no streams and no current card."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedcore.errors import InvalidInput


def require_device(device: str | torch.device) -> None:
    """Refuse one that this process cannot train on."""
    chosen = torch.device(device)
    if (chosen.index or 0) >= (count := torch.get_device_module(chosen).device_count()):
        raise InvalidInput(
            f'device={str(device)!r} is not available: torch sees {count} of that kind. Use "cpu".'
        )


def make_current(device: torch.device) -> None:
    """Let a plain "cuda" mean this card on the calling thread. Each thread starts on the first."""
    module = torch.get_device_module(device)
    if device.type != "cpu" and device.index is not None and hasattr(module, "set_device"):
        module.set_device(device)


def has_streams(device: torch.device) -> bool:
    """Whether it is an accelerator whose copies can overlap with other work."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Stream")


def place_for(dtype: torch.dtype, device: torch.device) -> torch.device:
    """The device, or the CPU if the device cannot hold such numbers."""
    if device.type != "cpu" and dtype in (torch.float64, torch.complex128):
        try:
            torch.empty(0, dtype=dtype, device=device)
        except TypeError:
            return torch.device("cpu")
    return device


def in_float64(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    """Each real tensor as float64, on its own device where that can be."""
    return (tensor.to(place_for(torch.float64, tensor.device)).double() for tensor in tensors)


def is_spread(model: nn.Module, device: torch.device) -> bool:
    """Whether the model lies on several cards of that kind, as `device_map` may leave it."""
    cards = {each.device for each in model.parameters() if each.device.type == device.type}
    return len(cards) > 1
