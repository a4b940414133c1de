"""A trainer and a tester, and how to call them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import anyio
from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import (
    InvalidReturnType,
    InvalidTask,
    MissingTesterSpec,
    MissingTrainerSpec,
    NetTypeMismatch,
)
from fedcore.metrics import Split
from fedcore.results import TestResult, TrainResult
from fedcore.settings.checks import did_you_mean
from fedcore.tasks.annotations import lineage
from fedcore.tasks.decorators import federate
from fedcore.tasks.loaders import loader_for, rows_of
from fedcore.tasks.signature import Spec, TesterSpec, TrainerSpec, name_of
from fedcore.weights.modules import unwrap
from fedcore.work.examples import RowCounter

R = TypeVar("R", TrainResult, TestResult)


class _Function:
    """A marked function, with the parameters that the engine fills and those that `config` may."""

    def __init__(self, function: Callable[..., Any], spec: Spec, data: list[str | None]) -> None:
        self.function = function
        self.spec = spec
        self.title = f"{name_of(function)}()"
        self._data = data
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.filled = {spec.net_parameter, spec.context_parameter, *data} - {None}
        self.extras = {p.name: p.default is p.empty for p in named if p.name not in self.filled}
        self.open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._positional = [(p.name, p.default) for p in named if p.kind is p.POSITIONAL_ONLY]

    def call(
        self,
        result: type[R],
        model: nn.Module,
        splits: list[Any],
        batch_size: int,
        config: Mapping[str, Any],
        context: Context,
    ) -> R:
        arguments: dict[Any, Any] = {**config, self.spec.net_parameter: model}
        for place, (name, rows) in enumerate(zip(self._data, splits, strict=True)):
            if name is not None:
                shuffle = result is TrainResult and place == 0
                arguments[name] = self._as_wanted(name, rows, batch_size, shuffle)
        first = cast(str, self._data[0])
        counter = RowCounter(arguments[first], batches=self.spec.wants[first] == "loader")
        arguments[first] = counter.data
        if self.spec.context_parameter is not None:
            arguments[self.spec.context_parameter] = context
        positional = [arguments.pop(name, default) for name, default in self._positional]
        returned = self.function(*positional, **arguments)
        if not isinstance(returned, result) and inspect.isawaitable(pending := returned):
            returned = anyio.run(lambda: pending)
        if not isinstance(returned, result):
            raise InvalidReturnType(
                f"{self.title} returned a {type(returned).__name__}. "
                f"Return {result.__name__}(loss=...)."
            )
        if returned.examples is None:
            return structs.replace(returned, examples=counter.rows())
        return returned

    def _as_wanted(self, name: str, rows: Any, batch_size: int, shuffle: bool) -> Any:
        wants = self.spec.wants[name]
        if wants == "dataset" and isinstance(rows, DataLoader):
            return rows_of(rows)
        if wants == "loader" and (isinstance(rows, Dataset) or "Dataset" in lineage(type(rows))):
            return loader_for(rows, batch_size, shuffle=shuffle)
        return rows


class FLTask:
    """The functions that a federation runs. Without a tester, nothing is tested."""

    def __init__(
        self, trainer: Callable[..., Any], tester: Callable[..., Any] | None = None
    ) -> None:
        spec = federate.trainer.spec_of(trainer)
        if not isinstance(spec, TrainerSpec):
            raise MissingTrainerSpec(_unmarked(trainer, "trainer"))
        self._trainer = _Function(trainer, spec, [spec.train_data_param, spec.val_data_param])
        self._tester = None
        if tester is not None:
            other = federate.tester.spec_of(tester)
            if not isinstance(other, TesterSpec):
                raise MissingTesterSpec(_unmarked(tester, "tester"))
            self._tester = _Function(tester, other, [other.test_data_param])
            _check_related(self._trainer, self._tester)

    @classmethod
    def from_trainer_and_tester(
        cls, trainer: Callable[..., Any], tester: Callable[..., Any] | None = None
    ) -> Self:
        return cls(trainer, tester)

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The user's code by its role, which a resumed run compares with what it had."""
        both = {"trainer": self._trainer, "tester": self._tester}
        return {role: each.function for role, each in both.items() if each is not None}

    @property
    def framework(self) -> str:
        return self._trainer.spec.framework

    @property
    def tests(self) -> bool:
        return self._tester is not None

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        functions = [self._trainer, *([self._tester] if self._tester else [])]
        known = [name for function in functions for name in function.extras]
        for key in config:
            if key in self._trainer.filled:
                raise InvalidTask(
                    f"config has the key {key!r}, but the engine passes that parameter of "
                    f"{self._trainer.title}. Remove the key."
                )
            if key not in known and not self._trainer.open_ended:
                raise InvalidTask(
                    f"config has the key {key!r}, but {self._trainer.title} has no such parameter."
                    + (did_you_mean(key, known) or " Add it, or remove the key.")
                )
        for function in functions:
            _check_model(function, model)
            for name, required in function.extras.items():
                if required and name not in config:
                    raise InvalidTask(
                        f"Nothing supplies the parameter {name!r} of {function.title}. "
                        f"Pass config={{{name!r}: ...}}, or give it a default."
                    )

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        trainer = self._trainer
        extras = {k: v for k, v in config.items() if trainer.open_ended or k in trainer.extras}
        splits = [data.train, data.val]
        return trainer.call(TrainResult, model, splits, data.batch_size, extras, context)

    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        assert self._tester is not None
        extras = {key: value for key, value in config.items() if key in self._tester.extras}
        splits = [getattr(data, split)]
        return self._tester.call(TestResult, model, splits, data.batch_size, extras, context)


class PyTorchFLTask(FLTask):
    """`FLTask`, under fed-rag's name."""


class HuggingFaceFLTask(FLTask):
    """`FLTask`, under fed-rag's name."""


def _unmarked(function: Callable[..., Any], role: str) -> str:
    return (
        f"{name_of(function)}() is not marked as a {role}. Decorate it with "
        f"@federate.{role}.pytorch or @federate.{role}.huggingface, and pass the trainer first."
    )


def _check_related(trainer: _Function, tester: _Function) -> None:
    pairs = [(a, b) for a in trainer.spec.net_lineages for b in tester.spec.net_lineages]
    if pairs and not any(a[0] in b or b[0] in a for a, b in pairs):
        raise NetTypeMismatch(
            f"{_takes(trainer)}, but {_takes(tester)}. Annotate both with the model's class."
        )


def _check_model(function: _Function, model: nn.Module) -> None:
    inner = unwrap(model)
    # A PEFT model stands in for the one that it wraps.
    forms = [model, *(inner.modules() if hasattr(inner, "peft_config") else [inner])]
    names = {name for kind in {type(form) for form in forms} for name in lineage(kind)}
    wanted = function.spec.net_lineages
    if wanted and not any(each[0] in names for each in wanted):
        raise NetTypeMismatch(
            f"{_takes(function)}, but the model is a {type(inner).__name__}. "
            "Pass a model of that class, or change the annotation."
        )


def _takes(function: _Function) -> str:
    spec = function.spec
    return f"{function.title} takes '{spec.net_parameter}: {spec.net_parameter_class_name}'"
