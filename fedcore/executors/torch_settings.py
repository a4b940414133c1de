"""Carrying torch's global settings to a worker."""

import torch
from msgspec import Struct


class TorchSettings(Struct, frozen=True):
    """The host's global settings that change results, for a worker to take over."""

    dtype: str
    matmul_precision: str
    deterministic: bool
    warn_only: bool

    @classmethod
    def current(cls) -> "TorchSettings":
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # It was set for each backend, and there is no one answer.
            precision = "highest"
        return cls(
            str(torch.get_default_dtype()).removeprefix("torch."),
            precision,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    def apply(self) -> None:
        torch.set_default_dtype(getattr(torch, self.dtype))
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
