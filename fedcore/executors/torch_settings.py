"""Carrying torch's global settings to a worker."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from msgspec import Struct

_FLAGS = (
    # The older switches for TF32 come first, then the newer from the general to the particular:
    # setting one also sets some of those after it.
    "backends.cudnn.allow_tf32",
    "backends.mkldnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    *(f"backends.cudnn.{op}.fp32_precision" for op in ("conv", "rnn")),
    *(f"backends.mkldnn.{op}.fp32_precision" for op in ("matmul", "conv", "rnn")),
    *(f"backends.cudnn.{flag}" for flag in ("enabled", "deterministic", "depthwise_kernel")),
    *(f"backends.cudnn.{flag}" for flag in ("benchmark", "benchmark_limit")),
    *(f"backends.mkldnn.{flag}" for flag in ("enabled", "deterministic")),
    *(f"backends.opt_einsum.{flag}" for flag in ("enabled", "strategy")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.miopen.immediate",
    "utils.deterministic.fill_uninitialized_memory",
)
_FUNCTIONS = {
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    "backends.cuda.fp16_bf16_reduction_math_sdp_allowed": (
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
_Setting = tuple[str, Callable[[], Any], Callable[[Any], object]]


class TorchSettings(Struct, frozen=True):
    """The host's global settings that change results, for a worker to take over."""

    values: dict[str, Any]

    @classmethod
    def current(cls, device: str = "cpu") -> "TorchSettings":
        gpu = torch.device(device).type == "cuda"
        found = {name: _read(get) for name, get, _ in _settings(gpu=gpu)}
        return cls({name: value for name, value in found.items() if value is not None})

    def apply(self) -> None:
        """What already has the host's value is left alone, and so keeps following its parent."""
        for name, get, put in _settings(gpu=True):
            if name in self.values and _read(get) not in (None, self.values[name]):
                put(self.values[name])


def _read(get: Callable[[], Any]) -> Any:
    """None if this torch lacks the setting, or newer switches leave an older one no one answer."""
    with suppress(AttributeError, RuntimeError):
        return get()
    return None


def _settings(*, gpu: bool) -> Iterator[_Setting]:
    """Each one's name, and how to read and to set it, in the order in which they are to be set."""
    yield (
        "dtype",
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    )
    yield (
        "deterministic",
        lambda: [
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ],
        lambda pair: torch.use_deterministic_algorithms(pair[0], warn_only=pair[1]),
    )
    yield (
        "anomalies",
        lambda: [torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()],
        lambda pair: torch.autograd.set_detect_anomaly(*pair),
    )
    yield "matmul", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    for path in _FLAGS:
        yield path, partial(_found, path), partial(_assign, path)
    for getter, setter in _FUNCTIONS.items():
        yield getter, partial(_call, getter), partial(_call, setter)
    for kind in ("fp16", "bf16"):
        path = f"backends.cuda.matmul.allow_{kind}_reduced_precision_reduction"
        yield path, partial(_reduction, path), partial(_assign_reduction, path)
    yield "quantized", partial(_found, "backends.quantized.engine"), _use_quantized_engine
    for library in ("blas", "linalg") if gpu else ():  # To answer, ROCm may start its driver.
        path = f"backends.cuda.preferred_{library}_library"
        yield path, partial(_library, path), partial(_call, path)


def _found(path: str) -> Any:
    return attrgetter(path)(torch)


def _assign(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_found(owner), name, value)


def _call(path: str, *arguments: Any) -> Any:
    return _found(path)(*arguments)


def _reduction(path: str) -> list[bool]:
    return [_found(path), _read(partial(_found, f"{path}_split_k")) is not False]


def _assign_reduction(path: str, pair: list[bool]) -> None:
    _assign(path, pair[0] if pair[1] else pair)  # Older releases take no pair.


def _library(path: str) -> str:
    return str(_call(path).name).lower()


def _use_quantized_engine(name: str) -> None:
    if name in torch.backends.quantized.supported_engines:  # A cluster may mix processors.
        _assign("backends.quantized.engine", name)
