"""Seeding the generators that user code draws on, so that no client inherits another's draws."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fedcore.clients import ClientData
from fedcore.weights import torch_private

_STATE_BYTES, _TWISTER = 5056, slice(24, 24 + 624 * 8)
"""The size of a CPU generator's state, and where its Mersenne twister's words lie."""


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, NumPy and torch, and the device's if it is no CPU."""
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
    for generator in _generators_of(data):
        generator.manual_seed(seed)


def loaders_in(data: ClientData) -> list[DataLoader[Any]]:
    return [rows for rows in (data.train, data.val, data.test) if isinstance(rows, DataLoader)]


def seed_secretly(key: bytes, device: torch.device, loaders: Iterable[DataLoader[Any]]) -> None:
    """Set the same generators from a secret key.

    A seed reaches only 2**32 of a CPU generator's states, few enough to try them all. So this
    fills the whole state.
    """

    def expanded(purpose: str, size: int) -> bytearray:
        return bytearray(hashlib.shake_256(key + purpose.encode()).digest(size))

    random.seed(expanded("python", 32))
    np.random.seed(np.frombuffer(expanded("numpy", 32), np.uint32))
    if device.type != "cpu":
        torch.manual_seed(int.from_bytes(expanded("device", 8)))
    own = (generator for loader in loaders for generator in _generators_of(loader))
    for place, generator in enumerate((torch.default_generator, *own)):
        state = generator.manual_seed(int.from_bytes(expanded(f"seed {place}", 8))).get_state()
        if len(state) == _STATE_BYTES:
            words = expanded(f"state {place}", len(state[_TWISTER]))
            state[_TWISTER] = torch.frombuffer(words, dtype=torch.uint8)
            generator.set_state(state)


def _generators_of(data: DataLoader[Any]) -> list[torch.Generator]:
    owners = (data, data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return [each for each in found if each is not None and isinstance(each, torch.Generator)]


@contextmanager
def borrowed_globals(threads: int, device: torch.device) -> Iterator[None]:
    """Run a block with this many torch threads, and afterwards restore the global generators, the
    thread count and the default dtype.
    """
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
