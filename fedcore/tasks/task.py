"""`FLTask`, the task that calls a user's trainer and tester."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import nn

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import (
    InvalidInput,
    InvalidTask,
    MissingTesterSpec,
    MissingTrainerSpec,
    NetTypeMismatch,
)
from fedcore.metrics import Split
from fedcore.ports.model import Binding
from fedcore.results import TestResult, TrainResult
from fedcore.settings.checks import did_you_mean
from fedcore.tasks.annotations import lineage
from fedcore.tasks.arrays import ArrayModel, is_tree
from fedcore.tasks.decorators import federate
from fedcore.tasks.function import PlainFunction, UserFunction, function_for
from fedcore.tasks.signature import name_of
from fedcore.weights.modules import unwrap

_HUGGINGFACE = {"PreTrainedModel", "PeftModel", "SentenceTransformer"}


class FLTask:
    """A task that is made of your own functions: a trainer, and perhaps a tester.

    Each may be a plain or `async` function, a `functools.partial`, a bound method or a callable
    object. Without a tester, nothing is tested.

    **What a function gets.** Its parameters are recognized by their annotations, or else by names
    such as these. Failing both, the first is the model and the second is the data.

    | Annotated | Or named | Gets |
    | --- | --- | --- |
    | `nn.Module` | `model`, `net`, `params` | A copy of the model with the global weights |
    | | `data`, `dataset`, `trainset` | The client's split, exactly as you gave it |
    | `DataLoader` | `loader`, `train_loader`, `dl` | The split, put in a loader if need be |
    | `Dataset` | | The split, or of a loader the rows that it draws |
    | | `X` and `y`, `inputs` and `targets` | The two halves of the split |
    | | `val_loader`, `val_data` | In a trainer, the client's `val`, or None |
    | `Context` | `context`, `ctx` | The [`Context`][fedcore.Context] |
    | | `device` | The model's device, unless `config` has one |
    | | Anything else | The value of that name in `config`, or its default |

    A data set or `(X, y)` needs a loader. The one that is built for you has the batch size of the
    client's `ClientData`, and shuffles for training. Two arrays of one shape and type count as two
    ready batches, so put such a pair in a `TensorDataset`.

    An optimizer over the federation's model may be passed in `config` or by a `partial`. Each turn
    then gets a new one, with the same settings and groups, over its own copy of the model.

    **What it may return.** [`TrainResult`][fedcore.TrainResult] says what a metric may be, and what
    a result weighs.

    | Returned | Meaning |
    | --- | --- |
    | Nothing | No metrics |
    | A number | The `loss`, of which lower is better |
    | A dict, a named tuple or a dataclass | Metrics. `examples` or `num_examples` is the weight |
    | A plain tuple | The metrics `result/0`, `result/1` and so on |
    | A model, a `state_dict` or arrays, or a tuple with one | The trained weights |
    | `TrainResult` or `TestResult` | Its `loss`, `metrics` and `examples` |

    **What a call starts from.** The model has the global weights, no gradients, and the modes in
    which you handed it in. A trainer gets it in `train()` mode if it was wholly in `eval()` mode,
    and a tester always gets it in `eval()` mode. Hooks, attributes and frozen tensors that the last
    client changed are put back, with a warning if that loses work. One change can go unnoticed: a
    write through `.data` to frozen tensors beyond the first 16 MiB, of which only a sample is
    watched.
    """

    def __init__(
        self, trainer: Callable[..., Any], tester: Callable[..., Any] | None = None
    ) -> None:
        marks = federate.trainer.spec_of, federate.tester.spec_of
        if marks[1](trainer) and not marks[0](trainer):
            raise MissingTrainerSpec(_marked_otherwise(trainer, "trainer"))
        if marks[0](tester) and not marks[1](tester):
            raise MissingTesterSpec(_marked_otherwise(tester, "tester"))
        self._trainer = function_for(trainer, marks[0](trainer), trains=True)
        self._tester = None
        self._framework = self._trainer.spec.framework
        if tester is not None:
            self._tester = function_for(tester, marks[1](tester), trains=False)
            _check_related(self._trainer, self._tester)

    @classmethod
    def from_trainer_and_tester(
        cls, trainer: Callable[..., Any], tester: Callable[..., Any] | None = None
    ) -> Self:
        """Build the task under fed-rag's name for it. It is the same as `FLTask(trainer,
        tester)`.
        """
        return cls(trainer, tester)

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The trainer and the tester by role, which a resumed run compares with those that it
        had.
        """
        both = {"trainer": self._trainer, "tester": self._tester}
        return {role: each.function for role, each in both.items() if each is not None}

    @property
    def framework(self) -> str:
        """ "huggingface" for functions that are marked so or that get such a model, and else
        "pytorch".
        """
        return self._framework

    @property
    def tests(self) -> bool:
        """Whether there is a tester."""
        return self._tester is not None

    def bind(self, model: Any, clients: Mapping[Any, ClientData] | None, seed: int) -> Binding:
        """Return a copy of the task that is fitted to this model. Arrays are wrapped in a
        module.
        """
        task, module = copy.copy(self), _as_module(model)
        task._trainer = self._trainer.for_model(module)
        task._tester = self._tester and self._tester.for_model(module)
        unmarked = isinstance(self._trainer, PlainFunction)
        if isinstance(module, ArrayModel) and not unmarked:
            raise NetTypeMismatch(
                f"{_takes(self._trainer)}, but the model is arrays. Remove its decorator."
            )
        if unmarked and _HUGGINGFACE.intersection(lineage(type(unwrap(module)))):
            task._framework = "huggingface"
        return Binding(task, module, clients)

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidTask` unless the functions can be called with this model and `config`."""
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
        """Call the trainer for one client."""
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
        """Call the tester on one split of a client's data."""
        assert self._tester is not None
        extras = {key: value for key, value in config.items() if key in self._tester.extras}
        splits = [getattr(data, split)]
        return self._tester.call(TestResult, model, splits, data.batch_size, extras, context)


class PyTorchFLTask(FLTask):
    """`FLTask`, under fed-rag's name."""


class HuggingFaceFLTask(FLTask):
    """`FLTask`, under fed-rag's name."""


def _marked_otherwise(function: Any, role: str) -> str:
    return (
        f"{name_of(function)}() is given as the {role}, but is marked as the other. Pass the "
        f"trainer first, or decorate it with @federate.{role}.pytorch."
    )


def _as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if is_tree(model):
        return ArrayModel(model)
    raise InvalidInput(
        f"model= cannot be a {type(model).__name__}. Pass a torch.nn.Module, or a dict or a list "
        "of arrays, such as Keras's get_weights(). For an estimator, pass "
        "task=fedcore_adapters.sklearn.SklearnTask()."
    )


def _check_related(trainer: UserFunction, tester: UserFunction) -> None:
    pairs = [(a, b) for a in trainer.spec.net_lineages for b in tester.spec.net_lineages]
    if pairs and not any(a[0] in b or b[0] in a for a, b in pairs):
        raise NetTypeMismatch(
            f"{_takes(trainer)}, but {_takes(tester)}. Annotate both with the model's class."
        )


def _check_model(function: UserFunction, model: nn.Module) -> None:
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


def _takes(function: UserFunction) -> str:
    spec = function.spec
    return f"{function.title} takes '{spec.net_parameter}: {spec.net_parameter_class_name}'"
