"""Secret randomness, for noise and for sampling. The run's seed plays no part in it."""

import hmac

import numpy as np
import torch
from msgspec import msgpack
from numpy.typing import NDArray
from torch import Tensor

from fedcore.errors import InvalidInput
from fedcore.events import RunForked
from fedcore.ports.store import EventStore
from fedcore.privacy.primitives import CHUNK, Keystream, new_key
from fedcore.weights import Weights, as_real, weights_sha256

_SHORTEST_KEY = 16


class KeyDeriver:
    """Hands out keys: fresh ones from the operating system, or a function of one secret."""

    def __init__(self, secret: bytes | str | None = None) -> None:
        if isinstance(secret, str):
            secret = secret.encode(errors="surrogatepass")
        if secret is not None and (not isinstance(secret, bytes) or len(secret) < _SHORTEST_KEY):
            raise InvalidInput(
                f"key must be at least {_SHORTEST_KEY} secret bytes or characters, since whoever "
                "guesses it can remove the noise. Make one with secrets.token_hex(32)."
            )
        self._secret = secret

    @property
    def repeatable(self) -> bool:
        return self._secret is not None

    def key(self, purpose: str, *context: float | str) -> bytes:
        if self._secret is None:
            return new_key()
        return hmac.digest(self._secret, msgpack.encode((purpose, *context)), "sha256")

    def key_for(self, values: Weights, purpose: str, *context: float | str) -> bytes:
        """A key that differs if the values do: one noise on two values shows their difference."""
        return self.key(purpose, *context, weights_sha256(values) if self.repeatable else "")


def salt_of(store: EventStore) -> tuple[str, ...]:
    """Context that sets a fork's keys apart from its parent's. Other runs have none."""
    return (fork.salt,) if (fork := store.last(RunForked)) else ()


def normal(stream: Keystream, count: int) -> NDArray[np.float64]:
    """At most `CHUNK` standard normal values, by Box and Muller's transform."""
    # Uniform on (0, 1] in steps of 2**-64, so that the tails reach beyond nine deviations.
    uniform = (stream.words(count + count % 2).reshape(2, -1) + 0.5) * 2.0**-64
    radius, angle = np.sqrt(-2 * np.log(uniform[0])), 2 * np.pi * uniform[1]
    return np.concatenate((radius * np.cos(angle), radius * np.sin(angle)))[:count]


def with_noise(tensor: Tensor, deviation: float, stream: Keystream) -> Tensor:
    """A copy, on the CPU, with Gaussian noise on each real number.

    The addition is in float64. Rounding that to float32 drops the low bits, in which the gaps of a
    floating-point sampler could betray the value.
    """
    noised = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    values = as_real(noised).view(-1).numpy()
    for start in range(0, len(values), CHUNK):
        part = values[start : start + CHUNK]
        part[:] = part + deviation * normal(stream, len(part))
    return noised


def coin_flips(stream: Keystream, count: int, chance: float) -> list[int]:
    """Which of `count` independent flips come up, each with a chance below 1."""
    bar = np.uint64(int(chance * 2**64))
    return [
        start + int(index)
        for start in range(0, count, CHUNK)
        for index in np.flatnonzero(stream.words(min(CHUNK, count - start)) < bar)
    ]
