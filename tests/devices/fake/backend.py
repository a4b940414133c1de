"""The Python half of the fake device. This module becomes `torch.fake`."""

import os
import sys

import torch

Event, Stream = torch.Event, torch.Stream


def register():
    torch.ops.load_library(os.environ["FAKE_DEVICE_LIBRARY"])
    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", sys.modules[__name__])
    torch.library.impl("aten::native_dropout", "PrivateUse1", _fused_dropout)


def like_mps(monkeypatch):
    monkeypatch.setenv("FAKE_DEVICE_NO_FLOAT64", "1")
    monkeypatch.setattr(torch.fake, "device_count", lambda: 1)
    for name in ("Stream", "current_device", "current_stream", "device", "set_device", "stream"):
        monkeypatch.delattr(torch.fake, name)


def _fused_dropout(x, p, train):
    """As on a GPU, its mask is not the one that `bernoulli_` draws from the same state."""
    mask = torch.rand_like(x) >= p
    return x * mask / (1 - p), mask


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _generator(device):
    return torch.ops.fake.default_generator(_index(device))


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 2


def current_device():
    return _index(None)


def set_device(device):
    torch.accelerator.set_device_index(device)


def device(device):
    return torch.accelerator.device_index(_index(device))


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def stream(stream):
    return stream


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


def manual_seed_all(seed):
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return _generator(device).get_state()


def set_rng_state(state, device=None):
    _generator(device).set_state(state)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]
