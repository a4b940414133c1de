"""Random numbers that depend only on a seed, a purpose, a round and a client.

Nothing here has state, so a draw is the same on any worker, in any order, and after a restart. None
of it is secret: privacy noise and masks must not come from here.
"""

import hashlib

import numpy as np
import torch


def derive(seed: int, purpose: str, round: int = 0, client: str | int | None = None) -> int:
    """Return a 63-bit seed that is independent of the seed for any other arguments. `purpose` is
    any word of your choice, such as "dropout".
    """
    key = f"{seed}\0{purpose}\0{round}\0{'' if client is None else client}"
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def numpy_generator(
    seed: int, purpose: str, round: int = 0, client: str | int | None = None
) -> np.random.Generator:
    """Return a new NumPy generator with the seed that `derive` gives for these arguments."""
    return np.random.default_rng(derive(seed, purpose, round, client))


def torch_generator(
    seed: int, purpose: str, round: int = 0, client: str | int | None = None
) -> torch.Generator:
    """Return a new CPU generator of torch with the seed that `derive` gives for these arguments."""
    return torch.Generator().manual_seed(derive(seed, purpose, round, client))
