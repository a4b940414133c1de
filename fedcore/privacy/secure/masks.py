"""Masks: keystreams added to a vector of words, modulo 2**64."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from fedcore.privacy.primitives import CHUNK, Keystream, Words, agree


class Mask(Struct, frozen=True):
    key: bytes
    subtracted: bool = False


def pairwise(party: int, private: bytes, peer: int, public: bytes) -> Mask:
    """What `party` adds on account of `peer`. The peer adds the opposite, so the two cancel."""
    return Mask(agree(private, public, b"mask"), subtracted=party > peer)


def add_masks(words: Words, masks: Iterable[Mask]) -> None:
    """In place, a chunk at a time: the words pass through memory once, however many masks."""
    streams = [(Keystream(mask.key), np.subtract if mask.subtracted else np.add) for mask in masks]
    scratch = Keystream.scratch()
    for start in range(0, len(words), CHUNK):
        part = words[start : start + CHUNK]
        for stream, apply in streams:
            apply(part, stream.words(len(part), scratch), out=part)
