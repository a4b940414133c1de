"""The `federate` decorators, which check a function's signature and return the same function."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fedcore.tasks.signature import Spec, tester_spec, trainer_spec

F = TypeVar("F", bound=Callable[..., Any])


class Decorators:
    def __init__(
        self, attribute: str, read: Callable[[Callable[..., Any], str, Mapping[str, Any]], Spec]
    ) -> None:
        self._attribute = attribute
        self._read = read

    def pytorch(self, function: F) -> F:
        """Mark a function that takes a `torch.nn.Module` and a `DataLoader` or `Dataset`."""
        return self._mark(function, "pytorch")

    def huggingface(self, function: F) -> F:
        """Mark a function that takes a HuggingFace model and a data set or loader."""
        return self._mark(function, "huggingface")

    def spec_of(self, function: Any) -> Spec | None:
        """The spec of a marked function, or of a `functools.partial` of one."""
        spec: Spec | None = getattr(function, self._attribute, None)
        if spec is None and isinstance(function, functools.partial):
            return self.spec_of(function.func)
        return spec

    def _mark(self, function: F, framework: str) -> F:
        # Postponed annotations may name classes that are local to the decorating function.
        spec = self._read(function, framework, sys._getframe(2).f_locals)
        # A bound method takes no attributes, but shows those of its function.
        setattr(
            function.__func__ if inspect.ismethod(function) else function, self._attribute, spec
        )
        return function


class _Federate:
    trainer = Decorators("__fl_task_trainer_config", trainer_spec)
    tester = Decorators("__fl_task_tester_config", tester_spec)


federate = _Federate()
"""Decorators that check the signature of a trainer or a tester where it is defined.

They are `federate.trainer.pytorch` and `federate.tester.pytorch`, and the same two with
`huggingface`, and all are optional. Under one, nothing goes by names or order: the model, the data
and the result must be annotated, and the function must return a `TrainResult` or a `TestResult`. A
trainer's second loader or data set gets the client's `val`. Annotations may be postponed, optional
or unions.

A decorator returns the same function, with what it found in the attribute
`__fl_task_trainer_config` or `__fl_task_tester_config`.

```python
from torch import nn
from torch.utils.data import DataLoader

from fedcore import TestResult, federate


@federate.tester.pytorch
def test(model: nn.Module, data: DataLoader) -> TestResult:
    return TestResult(loss=sum(nn.functional.mse_loss(model(x), y) for x, y in data) / len(data))
```
"""
