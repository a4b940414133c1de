"""What trainers and testers return."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct


class TrainResult(Struct, frozen=True):
    """`examples` is the update's weight; it defaults to the length of the training set."""

    loss: Any = None
    metrics: Mapping[str, Any] = {}
    examples: int | None = None


class TestResult(Struct, frozen=True):
    """`examples` is the metrics' weight; it defaults to the length of the test set."""

    __test__: ClassVar[bool] = False  # Its name would otherwise make pytest collect it.

    loss: Any = None
    metrics: Mapping[str, Any] = {}
    examples: int | None = None
