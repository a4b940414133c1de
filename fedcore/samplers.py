"""Samplers choose each round's cohort, as a function of the seed, the round and the log."""

from typing import ClassVar

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.ports.policy import Draw
from fedcore.seeds import numpy_generator

__all__ = ["Uniform"]


class Uniform(Struct, frozen=True):
    """Every set of `cohort` clients is equally likely. The default."""

    reads_store: ClassVar[bool] = False

    def sample(self, draw: Draw) -> list[ClientId]:
        return _uniformly(draw, draw.size)


def _uniformly(draw: Draw, count: int) -> list[ClientId]:
    """NumPy takes a small share of a large range without making the range."""
    generator = numpy_generator(draw.seed, "cohort", draw.round)
    places = generator.choice(len(draw.clients), count, replace=False, shuffle=False)
    return [draw.clients[place] for place in sorted(places.tolist())]
