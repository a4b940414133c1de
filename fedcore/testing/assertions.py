"""How a suite reports. It uses no `assert`, which `python -O` would remove."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

from msgspec import Struct
from torch import Tensor

from fedcore.errors import FedcoreError, FedcoreWarning
from fedcore.weights import weights_sha256


class Nonconformance(FedcoreError, AssertionError):
    """A part breaks a promise of its port. It is an `AssertionError`, so tests report a failure."""


def without_warnings() -> AbstractContextManager[object]:
    """For a run into which the suite has put faults on purpose."""
    return warnings.catch_warnings(action="ignore", category=FedcoreWarning)


def require(kept: object, promise: str) -> None:
    if not kept:
        raise Nonconformance(promise)


def require_same(found: Any, expected: Any, promise: str) -> None:
    """Tensors must agree bit for bit, and NaN equals NaN."""
    found, expected = _comparable(found), _comparable(expected)
    require(found == expected, f"{promise}\nExpected: {expected!r:.600}\nFound:    {found!r:.600}")


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"tensor {weights_sha256({'': value})[:16]}"
    if isinstance(value, Struct):
        fields = {name: _comparable(getattr(value, name)) for name in value.__struct_fields__}
        return type(value).__name__, fields
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return "NaN" if value != value else value
