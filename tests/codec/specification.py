"""Format 1 written out from the docstring of `fedcore.codec`: an oracle, and a forger of lies."""

import math
import struct
from array import array

import msgspec
import torch
import zstandard
from xxhash import xxh3_64_intdigest as xxh3

MIB = 2**20


def forge_header(index, *, version=1, length=None):
    packed = index if isinstance(index, bytes) else msgspec.msgpack.encode(index)
    start = b"\x89FCT" + struct.pack("<BI", version, len(packed) if length is None else length)
    return start + struct.pack("<I", xxh3(start) % 2**32) + packed + struct.pack("<Q", xxh3(packed))


def forge(index, *chunks):
    """A message whose checksums all hold. Each chunk is a list of stored planes."""
    message = forge_header(index)
    seed = int.from_bytes(message[-8:], "little")
    for number, planes in enumerate(chunks):
        fields, body = struct.pack(f"<{len(planes)}I", *map(len, planes)), b"".join(planes)
        message += fields + struct.pack("<Q", xxh3(fields + body, (seed + number) % 2**64)) + body
    return message


def parse(message, base):
    """Each name's bytes, given those of the base; and the modes of the planes that were met."""
    (length,) = struct.unpack_from("<I", message, 5)
    index = msgspec.msgpack.decode(message[13 : 13 + length])
    assert message.startswith(forge_header(index))
    at, seed = 21 + length, xxh3(message[13 : 13 + length])
    found, modes = {entry[0].decode(): b"" for entry in index}, set()
    for number, ((width, rotated, differenced), pieces) in enumerate(_chunks(index)):
        count = sum(stop - start for _, start, stop in pieces) // width
        lengths = struct.unpack_from(f"<{width}I", message, at)
        fields = message[at : at + 4 * width + 8 * differenced]
        at += len(fields) + 8
        body = message[at : at + sum(lengths)]
        assert message[at - 8 : at] == struct.pack("<Q", xxh3(fields + body, seed + number))
        planes = []
        for size in lengths:
            modes.add("raw" if size == count else message[at])
            planes.append(_plane(message[at : at + size], count))
            at += size
        words = list(planes[0])
        for place, plane in enumerate(planes[1:], 1):
            words = [word + byte * 256**place for word, byte in zip(words, plane, strict=True)]
        if rotated:
            words = [_rotate_back(word, 8 * width - 16) for word in words]
        if differenced:
            old = b"".join(base[name][start:stop] for name, start, stop in pieces)
            assert fields[-8:] == struct.pack("<Q", xxh3(old))
            starts = [
                int.from_bytes(old[i : i + width], "little") for i in range(0, len(old), width)
            ]
            steps = [-(word + 1) // 2 if word % 2 else word // 2 for word in words]
            words = [(a + b) % 256**width for a, b in zip(starts, steps, strict=True)]
        data = array({1: "B", 2: "H", 4: "I", 8: "Q"}[width], words).tobytes()
        for name, start, stop in pieces:
            found[name], data = found[name] + data[: stop - start], data[stop - start :]
    assert at == len(message)
    for name, *_, tied_to in index:
        if tied_to is not None:
            found[name.decode()] = found[index[tied_to][0].decode()]
    return found, modes


def _chunks(index):
    pools = {}
    for name, dtype_name, shape, differenced, tied_to in index:
        name, dtype = name.decode(), getattr(torch, dtype_name)
        size, width = math.prod(shape) * dtype.itemsize, dtype.itemsize // (1 + dtype.is_complex)
        floating = dtype.is_floating_point or dtype.is_complex
        coding = width, floating and width > 1 and not differenced, differenced
        if tied_to is not None or size == 0:
            continue
        if size >= MIB:
            step = 64 * width * math.ceil(size / math.ceil(size / (2 * MIB)) / (64 * width))
            yield from ((coding, [(name, i, min(i + step, size))]) for i in range(0, size, step))
            continue
        key = coding, size < 2**16
        if sum(stop for *_, stop in pools.get(key, [])) + size > 2 * MIB:
            yield coding, pools.pop(key)
        pools.setdefault(key, []).append((name, 0, size))
    yield from ((coding, pieces) for (coding, _), pieces in pools.items())


def _plane(stored, count):
    if len(stored) == count:
        return stored
    if stored[0] == 0:
        return zstandard.decompress(stored[1:])
    start, length = struct.unpack_from("<BI", stored, 1)
    low, high = map(zstandard.decompress, (stored[6 : 6 + length], stored[6 + length :]))
    first = [a % 16 + b % 16 * 16 for a, b in zip(low, high, strict=True)]
    second = [a // 16 + b // 16 * 16 for a, b in zip(low, high, strict=True)]
    return bytes((value + start) % 256 for value in (first + second)[:count])


def _rotate_back(word, low_bits):
    top, low = divmod(word, 2**low_bits)
    return (top // 2 + top % 2 * 2**15) * 2**low_bits + low
