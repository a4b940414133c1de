"""Seeding the generators that user code draws on, so that no client inherits another's draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fedcore.weights import torch_private


def seed_globals(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if device.type == "cpu":  # `torch.manual_seed` also visits every kind of device, slowly.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def seed_loader(data: DataLoader[Any], seed: int) -> None:
    """A loader's own generator would otherwise remember which rounds this worker ran."""
    if data.persistent_workers:
        torch_private.end_persistent_workers(data)
    for owner in (data, data.sampler, getattr(data.batch_sampler, "sampler", None)):
        generator = getattr(owner, "generator", None)
        if generator is not None and isinstance(generator, torch.Generator):
            generator.manual_seed(seed)


@contextmanager
def borrowed_globals(threads: int, device: torch.device) -> Iterator[None]:
    """Lend the process's generators and thread count to user code, and put them back."""
    python, numpy, host_threads = random.getstate(), np.random.get_state(), torch.get_num_threads()
    dtype = torch.get_default_dtype()
    kind = "cuda" if device.type == "cpu" else device.type
    devices = [] if device.type == "cpu" else range(torch.get_device_module(kind).device_count())
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(host_threads)
        torch.set_default_dtype(dtype)
        np.random.set_state(numpy)
        random.setstate(python)
