import contextlib
import io
import struct
import tracemalloc

import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcore.codec import decode, encode, read
from fedcore.errors import CodecError, NewerFormat
from tests.codec.samples import model, weights
from tests.codec.specification import forge, forge_header

BASE = {"moved": weights(20)}
MESSAGE = encode({"moved": BASE["moved"] * 1.01, "new": weights(90).bfloat16().abs()}, BASE)


def streamed(data, *args, **settings):
    return read(io.BytesIO(data), *args, **settings)


both_ways = pytest.mark.parametrize("load", [decode, streamed])


def entry(*shape, name=b"w", dtype="uint8", differenced=False, tied_to=None):
    return [name, dtype, shape, differenced, tied_to]


def frame(size, **settings):
    return zstandard.ZstdCompressor(**settings).compress(bytes(size))


def nibbles(low, high):
    return struct.pack("<BBI", 1, 0, len(low)) + low + high


def understated(size, claim):
    """A frame of `size` zeros whose header claims fewer."""
    honest = frame(size, write_content_size=False)
    return honest[:4] + b"\x80" + honest[5:6] + struct.pack("<I", claim) + honest[6:]


@both_ways
def test_every_truncation_is_refused(load):
    for length in range(len(MESSAGE)):
        with pytest.raises(CodecError, match="end too early"):
            load(MESSAGE[:length], BASE)


def test_every_flipped_bit_is_refused():
    for bit in range(8 * len(MESSAGE)):
        flipped = bytearray(MESSAGE)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(CodecError):
            decode(flipped, BASE)


@both_ways
def test_damage_is_found_by_any_thread(load):
    tensors, base = model()
    data = bytearray(encode(tensors, base))
    data[len(data) // 2] ^= 4
    with pytest.raises(CodecError, match="checksum"):
        load(data, base, threads=3)


def test_chunks_cannot_be_swapped_or_moved_to_another_message():
    def chunks(name):
        data = encode({name: torch.arange(2, dtype=torch.uint8).repeat_interleave(2**21)})
        start = len(forge_header([entry(2**22, name=name.encode())]))
        middle = start + 12 + int.from_bytes(data[start : start + 4], "little")
        return data[:start], data[start:middle], data[middle:]

    header, first, second = chunks("a")
    assert decode(header + first + second)["a"][-1] == 1
    for data in (header + second + first, header + first + chunks("b")[2]):
        with pytest.raises(CodecError, match="checksum"):
            decode(data)


def test_trailing_bytes_are_refused():
    with pytest.raises(CodecError, match="1 bytes follow"):
        decode(MESSAGE + b"\0", BASE)


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(NewerFormat, match=r"format 2.*Upgrade"):
        decode(forge_header([], version=2))


@both_ways
def test_the_limit_is_exact_and_counts_tied_names(load):
    data = encode(dict.fromkeys("ab", torch.zeros(25)))
    assert len(load(data, max_bytes=200)) == 2
    with pytest.raises(CodecError, match=r"200 bytes.*199.*max_bytes"):
        load(data, max_bytes=199)


def test_the_forger_can_tell_the_truth():
    for plane in (bytes(300), b"\0" + frame(300), nibbles(frame(150), frame(150))):
        assert decode(forge([entry(300)], [plane]))["w"].tolist() == [0] * 300


LIES = {
    "another format": (b"PK\3\4" + bytes(40), "not fedcore"),
    "terabytes": (forge([entry(2**42)]), "max_bytes"),
    "gigabytes that never come": (forge([entry(2**32)]), "too early"),
    "a huge index": (forge_header([], length=2**32 - 1), "index of"),
    "a huge list": (forge(b"\xdd\xff\xff\xff\xff"), "parsed"),
    "deep nesting": (forge(b"\x91" * 100_000), "parsed"),
    "a negative size": (forge([entry(-1)]), "parsed"),
    "too many dimensions": (forge([entry(*[1] * 65)]), "parsed"),
    "a huge empty tensor": (forge([entry(0, 2**62, 2**62)]), "impossible shape"),
    "a broken name": (forge([entry(0, name=b"\xff")]), "parsed"),
    "a name twice": (forge([entry(0), entry(0)]), "twice"),
    "no dtype": (forge([entry(1, dtype="load")]), "dtype"),
    "tied to itself": (forge([entry(1, tied_to=0)]), "tied"),
    "tied forwards": (forge([entry(1, tied_to=1), entry(1, name=b"v")]), "tied"),
    "tied to another shape": (forge([entry(0), entry(9, name=b"v", tied_to=0)]), "tied"),
    "a long plane": (forge([entry(3)], [b"four"]), "length"),
    "an empty plane": (forge([entry(3)], [b""]), "length"),
    "no mode": (forge([entry(300)], [b"\7" + frame(300)]), "mode"),
    "a bomb": (forge([entry(9000)], [b"\0" + frame(2**26)]), "wrong size"),
    "a quiet bomb": (
        forge([entry(9000)], [b"\0" + frame(2**26, write_content_size=False)]),
        "size",
    ),
    "a lying bomb": (forge([entry(9000)], [b"\0" + understated(2**26, 9000)]), "decompressed"),
    "a short frame": (forge([entry(300)], [b"\0" + understated(200, 300)]), "decompressed"),
    "two frames": (forge([entry(300)], [b"\0" + frame(300) * 2]), "decompressed"),
    "uneven nibbles": (forge([entry(300)], [nibbles(frame(150), frame(149))]), "wrong size"),
}


@both_ways
@pytest.mark.parametrize("lie", LIES)
def test_lies_are_refused_before_any_large_allocation(load, lie):
    data, message = LIES[lie]
    tracemalloc.start()
    try:
        with pytest.raises(CodecError, match=message):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@both_ways
def test_without_a_limit_petabytes_are_still_a_clear_error(load):
    with pytest.raises(CodecError, match=r"too early|no memory"):
        load(forge([entry(2**56)], [b"\0" + frame(2**21)]), max_bytes=None)


@settings(max_examples=150)
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3))
def test_changes_under_valid_checksums_raise_nothing_else(in_index, changes):
    index = bytearray(forge_header([entry(3, 100), entry(3, 100, name=b"v", tied_to=0)])[13:-8])
    plane = bytearray(nibbles(zstandard.compress(b"abc" * 50), frame(150)))
    changed = index if in_index else plane
    for place, value in changes:
        changed[place % len(changed)] = value
    with contextlib.suppress(CodecError) if changes else contextlib.nullcontext():
        found = decode(forge(bytes(index), [bytes(plane)]))
        assert {tensor.nbytes for tensor in found.values()} == {300}


def test_an_empty_tensor_may_claim_a_base():
    found = decode(forge([entry(0, differenced=True)]), {"w": torch.empty(0, dtype=torch.uint8)})
    assert found["w"].shape == (0,)
