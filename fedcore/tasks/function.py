"""Calling a user's trainer or tester: which arguments it gets, and what its result means."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import anyio
from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidReturnType
from fedcore.ports.model import as_given
from fedcore.results import TrainResult
from fedcore.settings.signatures import signature_of
from fedcore.tasks.loaders import as_loader, columns_of, rows_of
from fedcore.tasks.optimizers import OptimizerSpec, with_specs
from fedcore.tasks.plain import PlainSpec, looks_like_accuracy, plain_spec
from fedcore.tasks.returns import R, result_of, without_model
from fedcore.tasks.signature import Spec, TesterSpec, TrainerSpec, name_of
from fedcore.work.data_forms import as_dataset, is_record
from fedcore.work.examples import RowCounter
from fedcore.work.notices import notice


class UserFunction:
    """A marked function, with the parameters that the engine fills and those that `config` may."""

    def __init__(self, function: Callable[..., Any], spec: Spec, data: list[str | None]) -> None:
        self.function = function
        self.spec = spec
        self.title = f"{name_of(function)}()"
        self._data = data
        parameters = signature_of(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.filled = {spec.net_parameter, spec.context_parameter, *data} - {None}
        self.extras = {p.name: p.default is p.empty for p in named if p.name not in self.filled}
        """The parameters that `config` may fill, and whether each is required."""
        self.open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._positional = [(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]

    def for_model(self, model: nn.Module) -> Self:
        """With specs for the optimizers that a `partial` holds."""
        bound, function = copy.copy(self), self.function
        if isinstance(function, functools.partial):
            keywords = with_specs(function.keywords, model)
            bound.function = functools.partial(function.func, *function.args, **keywords)
        return bound

    def call(
        self,
        result: type[R],
        model: nn.Module,
        splits: list[Any],
        batch_size: int,
        config: Mapping[str, Any],
        context: Context,
    ) -> R:
        bound = self.function.keywords if isinstance(self.function, functools.partial) else {}
        arguments: dict[Any, Any] = {
            key: value.build(model) if isinstance(value, OptimizerSpec) else value
            for key, value in {**bound, **config}.items()
        }
        arguments[self.spec.net_parameter] = passed = as_given(model)
        for place, (name, rows) in enumerate(zip(self._data, splits, strict=True)):
            if name is not None:
                shuffle = result is TrainResult and place == 0
                arguments[name] = self._as_wanted(name, rows, batch_size, shuffle)
        first = cast(str, self._data[0])
        counter = self._counter(arguments[first])
        arguments[first] = counter.data
        self._complete(arguments, context)
        positional = [arguments.pop(name, default) for name, default in self._positional]
        try:
            returned = self.function(*positional, **arguments)
        except Exception as error:
            if self.spec.wants[first] == "anything" and isinstance(splits[0], Dataset):
                error.add_note(
                    f"{first!r} is the client's {type(splits[0]).__name__} itself. If {self.title} "
                    "expects batches, give the clients loaders, or name the parameter 'loader'."
                )
            raise
        if not isinstance(returned, result) and inspect.isawaitable(pending := returned):
            returned = anyio.run(lambda: pending)
        found = self._result(returned, result, model, passed)
        if found.examples is None:
            return structs.replace(found, examples=self._rows(counter, splits[0], result))
        return found

    def _as_wanted(self, name: str, rows: Any, batch_size: int, shuffle: bool) -> Any:
        wants = self.spec.wants[name]
        if wants == "dataset" and isinstance(rows, DataLoader):
            return rows_of(rows)
        return as_loader(rows, batch_size, shuffle=shuffle) if wants == "loader" else rows

    def _counter(self, data: Any) -> RowCounter:
        wants = self.spec.wants[cast(str, self._data[0])]
        return RowCounter(data, batches=None if wants == "anything" else wants == "loader")

    def _complete(self, arguments: dict[Any, Any], context: Context) -> None:
        if self.spec.context_parameter is not None:
            arguments[self.spec.context_parameter] = context

    def _result(self, returned: Any, result: type[R], model: nn.Module, passed: Any) -> R:
        if not isinstance(returned, result):
            raise InvalidReturnType(
                f"{self.title} returned a {type(returned).__name__}. "
                f"Return {result.__name__}(loss=...)."
            )
        return returned

    def _rows(self, counter: RowCounter, data: Any, result: type[R]) -> int | None:
        return counter.rows()


class PlainFunction(UserFunction):
    """A function without a decorator, whose parameters and results are read by convention."""

    spec: PlainSpec

    def __init__(self, function: Callable[..., Any], *, trains: bool) -> None:
        spec = plain_spec(function, trains=trains)
        super().__init__(function, spec, [spec.data_param, *[spec.val_data_param] * trains])
        if spec.targets_param is not None:
            self.filled.add(spec.targets_param)
            del self.extras[spec.targets_param]
        if "device" in self.extras:
            self.extras["device"] = False
            device = signature_of(function).parameters["device"]
            self._device_by_name = device.annotation in (str, "str") or type(device.default) is str
        self._misnames = not trains and looks_like_accuracy(function)

    def _as_wanted(self, name: str, rows: Any, batch_size: int, shuffle: bool) -> Any:
        if self.spec.wants[name] == "loader":
            rows = as_dataset(rows)
        if self.spec.targets_param is None or name != self.spec.data_param:
            return super()._as_wanted(name, rows, batch_size, shuffle)
        pair = columns_of(rows) if isinstance(rows, Dataset | DataLoader) else rows
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidInput(
                f"{self.title} takes {name} and {self.spec.targets_param}, but the data is a "
                f"{type(rows).__name__} that is no such pair. Give each client (inputs, targets)."
            )
        return tuple(pair)

    def _complete(self, arguments: dict[Any, Any], context: Context) -> None:
        super()._complete(arguments, context)
        if "device" in self.extras:
            device = context.device
            arguments.setdefault("device", str(device) if self._device_by_name else device)
        if (targets := self.spec.targets_param) is not None:
            inputs = self.spec.data_param
            arguments[inputs], arguments[targets] = arguments[inputs]

    def _result(self, returned: Any, result: type[R], model: nn.Module, passed: Any) -> R:
        if result is TrainResult:
            returned = without_model(returned, model, passed)
        found = result_of(returned, result)
        if self._misnames and returned is not None and found.loss is returned:
            notice(
                "metric-unnamed",
                f"{self.title} returns a bare number, which counts as the loss, so that the lowest "
                'is best. If it is an accuracy, return {"accuracy": ...}, or else {"loss": ...}.',
            )
        return found

    def _rows(self, counter: RowCounter, data: Any, result: type[R]) -> int | None:
        """The length of a file's name is no count of its rows."""
        uncounted = isinstance(data, str | bytes | os.PathLike) or is_record(data)
        rows = None if uncounted else counter.rows()
        if rows is None and result is TrainResult:
            raise InvalidReturnType(
                f"The client's data is a {type(data).__name__}, which does not tell how many rows "
                f'it has. Let {self.title} return {{"examples": ...}}, to weigh its update.'
            )
        return 1 if rows is None else rows


def function_for(function: Callable[..., Any], mark: Spec | None, *, trains: bool) -> UserFunction:
    if isinstance(mark, TrainerSpec):
        return UserFunction(function, mark, [mark.train_data_param, mark.val_data_param])
    if isinstance(mark, TesterSpec):
        return UserFunction(function, mark, [mark.test_data_param])
    return PlainFunction(function, trains=trains)
