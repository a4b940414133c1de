"""The fuzz target. Checksums are made to pass, as a liar would, or nothing would get past them."""

import importlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import atheris
import torch
from torch import Tensor

from fedcore.errors import CodecError, NewerFormat
from fedcore.weights import raw_bytes

# Importing fedcore has loaded the codec, so it is loaded again to be instrumented.
with atheris.instrument_imports(include=["fedcore.codec"]):
    for loaded in [name for name in sys.modules if name.startswith("fedcore.codec")]:
        del sys.modules[loaded]
    codec = importlib.import_module("fedcore.codec")

_LIMIT = 2**20
_BASE = {"w": torch.linspace(-1, 1, 80), "n": torch.tensor(3)}


def _seeds() -> Iterator[bytes]:
    ramp = (torch.arange(2**14 + 1) % 7).to(torch.uint8)
    yield codec.encode({"w": _BASE["w"] * 1.01, "n": torch.tensor(4)}, _BASE)
    yield codec.encode({"nibbles": ramp, "tied": ramp, "empty": torch.empty(0, 2)})
    for dtype in (torch.bfloat16, torch.float64, torch.complex64, torch.bool):
        yield codec.encode({"a": ramp[:70].view(7, 10).to(dtype), "b": torch.ones((), dtype=dtype)})


def _outcome(load: Callable[[], dict[str, Tensor]]) -> dict[str, bytes] | None:
    try:
        tensors = load()
    except (CodecError, NewerFormat):
        return None
    if sum(tensor.nbytes for tensor in tensors.values()) > _LIMIT:
        raise AssertionError("The size limit was passed.")
    return {name: bytes(raw_bytes(tensor)) for name, tensor in tensors.items()}


def check(data: bytes) -> None:
    """Any other error is a finding, and so is a stream that is read otherwise than memory."""
    file = io.BytesIO(data)
    streamed = _outcome(lambda: codec.read(file, _BASE, max_bytes=_LIMIT))
    if streamed != _outcome(lambda: codec.decode(data[: file.tell()], _BASE, max_bytes=_LIMIT)):
        raise AssertionError("read and decode disagree.")


if __name__ == "__main__":
    mock.patch("fedcore.codec.header.xxh3_64_intdigest", lambda _: 0).start()
    mock.patch("fedcore.codec.records._checksum", lambda *_: bytes(8)).start()
    for number, seed in enumerate(_seeds()):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
