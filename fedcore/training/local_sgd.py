"""The usual local training loop and its tester, as a ready task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any, ClassVar

import torch
from msgspec import Struct, structs
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidTask
from fedcore.metrics import Split
from fedcore.results import TestResult, TrainResult
from fedcore.settings.checks import did_you_mean, number, whole_number
from fedcore.training.batches import TARGET_KEYS, Collate, batches
from fedcore.training.dense import DenseClassifier
from fedcore.training.descent import fusion, stepper
from fedcore.training.stacked import train_stacked
from fedcore.weights import Weights

Criterion = Callable[..., Any]
"""A function of (outputs, targets) that gives the batch's mean."""

_SETTINGS = ("lr", "epochs", "steps", "batch_size", "momentum", "weight_decay", "max_grad_norm")


class _Scored(Struct, frozen=True):
    loss: Tensor
    outputs: Any
    targets: Any
    rows: int


class _WithLoss(Struct, frozen=True):
    loss: Criterion | None = cross_entropy
    """None if the model returns its own loss when it is called with the whole batch."""


class LocalSGD(_WithLoss, frozen=True, kw_only=True):
    """Trains with plain SGD, and tests the loss and, for a classifier, the accuracy.

    A batch is `(*inputs, targets)`, or a dict of the model's keyword arguments with the targets
    under "labels", "label", "target" or "y". A federation's `config` overrides the settings from
    `lr` to `max_grad_norm`. A `DataLoader` keeps its own batch size and order.
    """

    pure: ClassVar[bool] = True

    lr: float = 0.1
    epochs: int = 1
    steps: int | None = None
    """If set, exactly this many steps, however many epochs they take."""
    batch_size: int = 10
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    shuffle: bool = True
    test_batch_size: int = 256
    channels_last: bool = False
    """Convolve in the layout that is fastest on most hardware. The rounding changes, and a model
    that calls `view` on a convolution's output fails."""
    fused: bool = False
    """On a CPU, step the linear layers that end a `Sequential` without making their gradients.
    The rounding changes."""
    together: int = 1
    """Train up to this many clients in one computation, which pays for small models."""
    metrics: Mapping[str, Criterion] = {}
    """Further test metrics, by name."""
    collate: Collate | None = None
    """Makes a batch from a list of examples. The default stacks them, and pads ragged ones."""

    def __post_init__(self) -> None:
        if self.loss is not None and (isinstance(self.loss, type) or not callable(self.loss)):
            raise InvalidInput(
                "loss must be a function of (outputs, targets), such as "
                f"torch.nn.CrossEntropyLoss(), not {self.loss!r}."
            )
        for name in ("lr", "weight_decay"):
            number(name, getattr(self, name), at_least=0)
        number("momentum", self.momentum, at_least=0, below=1)
        for name in ("epochs", "batch_size", "test_batch_size", "together"):
            whole_number(name, getattr(self, name), at_least=1)
        if self.steps is not None:
            whole_number("steps", self.steps, at_least=1)
        if self.max_grad_norm is not None:
            number("max_grad_norm", self.max_grad_norm, above=0)

    @property
    def framework(self) -> str:
        return "pytorch"

    @property
    def tests(self) -> bool:
        return True

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        for key in config:
            if key not in _SETTINGS:
                fix = did_you_mean(key, _SETTINGS) or f" Use {', '.join(_SETTINGS)}."
                raise InvalidTask(f"LocalSGD has no setting {key!r} for config to change.{fix}")
        self._configured(config)

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        task = self._configured(config)
        model.train()
        if task.channels_last:
            for weight in model.parameters():
                if weight.ndim == 4:  # The activations follow the weights' layout.
                    weight.data = weight.data.to(memory_format=torch.channels_last)
        parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        rates = {"lr": task.lr, "momentum": task.momentum, "weight_decay": task.weight_decay}
        step, loss = stepper(parameters, **rates), _Mean()
        fusing = fusion(**rates) if task.fused and task.max_grad_norm is None else None
        dense = DenseClassifier.of(model, task.loss, fusion=fusing, any_front=task.fused)
        for batch in islice(task._epochs(data.train, context.device), task.steps):
            for parameter in parameters:
                parameter.grad = None
            if dense is not None and dense.takes(batch):
                loss.add(dense.backward(*batch), batch[1].shape[0])
            else:
                scored = task._score(model, batch)
                scored.loss.backward()
                loss.add(scored.loss, scored.rows)
            if task.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(parameters, task.max_grad_norm)
            step()
        counted = None if hasattr(data.train, "__len__") else loss.weight // task.epochs
        return TrainResult(loss=loss.value, examples=_rows_of_tensors(data.train) or counted)

    def train_together(
        self,
        model: nn.Module,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
    ) -> Sequence[tuple[TrainResult, Weights] | None]:
        task = self._configured(config)
        if task.loss is None or task.collate or task.steps or task.max_grad_norm:
            return [None] * len(clients)
        names = ("lr", "epochs", "batch_size", "momentum", "weight_decay", "shuffle", "fused")
        settings = {name: getattr(task, name) for name in names}
        return train_stacked(model, task.loss, [each.train for each in clients], seeds, **settings)

    @torch.no_grad()
    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        model.eval()
        loss, accuracy, further = _Mean(), _Mean(), {name: _Mean() for name in self.metrics}
        for batch in batches(
            getattr(data, split),
            self.test_batch_size,
            shuffle=False,
            device=context.device,
            collate=self.collate,
        ):
            scored = self._score(model, batch)
            loss.add(scored.loss, scored.rows)
            if (hits := _hits(scored.outputs, scored.targets)) is not None and len(hits):
                accuracy.add(int(hits.sum()) / len(hits), len(hits))
            for name, metric in self.metrics.items():
                further[name].add(metric(scored.outputs, scored.targets), scored.rows)
        means = {"accuracy": accuracy, **further}
        metrics = {name: mean.value for name, mean in means.items() if mean.weight}
        return TestResult(loss=loss.value, metrics=metrics, examples=loss.weight)

    def _configured(self, config: Mapping[str, Any]) -> "LocalSGD":
        if not config:
            return self
        # A schedule computes in floats, so it gives 2.0 epochs.
        whole = {
            key: round(value)
            for key, value in config.items()
            if key in ("epochs", "steps", "batch_size") and isinstance(value, float)
        }
        return type(self)(**{**structs.asdict(self), **config, **whole})

    def _epochs(self, data: Any, device: torch.device) -> Iterator[Any]:
        for _ in range(self.epochs) if self.steps is None else count():
            epoch = batches(
                data, self.batch_size, shuffle=self.shuffle, device=device, collate=self.collate
            )
            if (first := next(epoch, None)) is None:
                return
            yield first
            yield from epoch

    def _score(self, model: nn.Module, batch: Any) -> _Scored:
        if isinstance(batch, tuple | list) and (self.loss is None or len(batch) > 1):
            targets = batch[-1]
            result = model(*batch) if self.loss is None else model(*batch[:-1])
        elif isinstance(batch, Mapping):
            key = next((key for key in TARGET_KEYS if key in batch), None)
            if key is None and self.loss is not None:
                raise InvalidTask(
                    f"The batch has the keys {list(batch)} and no targets. Put them under one of "
                    f"{list(TARGET_KEYS)}, or pass loss=None if the model returns its own loss."
                )
            targets = batch.get(key)
            result = model(**{k: v for k, v in batch.items() if self.loss is None or k != key})
        elif self.loss is None:
            targets, result = None, model(batch)
        else:
            raise InvalidTask(
                "LocalSGD needs batches of (inputs, targets), or dicts, but this one has no "
                "targets. Pass loss=None if the model returns its own loss."
            )
        outputs = _field(result, "logits")
        loss = _field(result, "loss") if self.loss is None else self.loss(outputs, targets)
        return _Scored(loss, outputs, targets, _rows(batch if targets is None else targets))


class _Mean:
    """A weighted mean that reads its values in bulk, since each read waits for the device."""

    def __init__(self) -> None:
        self.weight = 0
        self._sum = 0.0
        self._unread: list[tuple[Any, int]] = []

    def add(self, value: Any, weight: int) -> None:
        self.weight += weight
        self._unread.append((value.detach() if isinstance(value, Tensor) else value, weight))
        if len(self._unread) == 256:
            self._read()

    @property
    def value(self) -> float | None:
        self._read()
        return self._sum / self.weight if self.weight else None

    def _read(self) -> None:
        self._sum += sum(float(value) * weight for value, weight in self._unread)
        self._unread.clear()


def _field(result: Any, name: str) -> Any:
    """A part of a model's output, if it has parts, as HuggingFace's do."""
    if isinstance(result, Tensor):
        return result
    return (
        result.get(name, result) if isinstance(result, Mapping) else getattr(result, name, result)
    )


def _rows(batch: Any) -> int:
    if isinstance(batch, Mapping):
        return _rows(next(iter(batch.values())))
    return _rows(batch[0]) if isinstance(batch, tuple) else len(batch)


def _rows_of_tensors(data: Any) -> int | None:
    """The rows of a plain (x, y) pair, whose own length says nothing of them."""
    return len(data[0]) if type(data) is tuple and data and isinstance(data[0], Tensor) else None


def _hits(outputs: Any, targets: Any) -> Tensor | None:
    """Whether each prediction is right, if there is one class number for each row of scores."""
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        return None
    if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
        return None
    if outputs.shape[:1] + outputs.shape[2:] != targets.shape:
        return None
    return (outputs.argmax(1) == targets)[targets >= 0]
