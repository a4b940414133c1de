"""format1.fct was written by the first release, and must stay readable. Never write it again."""

from pathlib import Path

import torch

from fedcore.codec import decode, encode
from tests.codec import specification
from tests.codec.samples import assert_same, bits

FIXTURE = Path(__file__).with_name("format1.fct")


def contents():
    """Made by exact arithmetic, so it is the same with any torch on any machine."""
    ramp = torch.arange(17_001)
    scattered = (ramp * ramp * 7919 % 2003 - 1001) / 4096
    base = {"moved": scattered[:300].clone(), "steps": torch.tensor(41)}
    tensors = {
        "weight": scattered.to(torch.bfloat16),
        "moved": base["moved"] + (ramp[:300] % 5 - 2) / 2**20,
        "steps": torch.tensor(40),
        "long": (torch.arange(2**21 + 70) // 500_000).to(torch.uint8),
        **{f"pooled.{i}": torch.full((700_000,), i, dtype=torch.int8) for i in range(3)},
        "special": torch.tensor([-0.0, float("inf"), 1e-320], dtype=torch.float64),
        "phases": torch.complex(scattered[:70], scattered[70:140]),
        "mask é": (ramp[:100] % 3 == 0).view(10, 10),
        "nothing": torch.empty(2, 0, dtype=torch.float16),
    }
    return tensors | {"tied": tensors["weight"]}, base


def test_format_1_stays_readable():
    tensors, base = contents()
    found = decode(FIXTURE.read_bytes(), base)
    assert_same(found, tensors)
    assert found["tied"] is found["weight"]


def test_the_documented_format_is_what_is_written():
    tensors, base = contents()
    old = {name: bits(tensor) for name, tensor in base.items()}
    found, modes = specification.parse(encode(tensors, base), old)
    assert [name for name in tensors if found[name] != bits(tensors[name])] == []
    assert modes == {"raw", 0, 1}
