"""The usual local training loop and its tester, as a ready task."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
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
from fedcore.training.batches import Collate, as_source, batches
from fedcore.training.dense import DenseClassifier
from fedcore.training.descent import fusion, stepper
from fedcore.training.scoring import Criterion, Mean, Scored, SplitScore, check_shapes
from fedcore.training.stacked import train_stacked
from fedcore.weights import Weights
from fedcore.weights.torch_private import BATCH_NORMS
from fedcore.work.examples import TARGET_KEYS, RowCounter, rows_in

_SETTINGS = ("lr", "epochs", "steps", "batch_size", "momentum", "weight_decay", "max_grad_norm")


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
    """Further test metrics, by name. Each is called with the outputs of the whole split."""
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
        step, loss = stepper(parameters, **rates), Mean()
        fusing = fusion(**rates) if task.fused and task.max_grad_norm is None else None
        dense = DenseClassifier.of(model, task.loss, fusion=fusing, any_front=task.fused)
        source = as_source(data.train, model)
        counter = RowCounter(source, batches=not hasattr(source, "__getitem__"))
        for batch in islice(task._epochs(counter.data, context.device), task.steps):
            for parameter in parameters:
                parameter.grad = None
            if dense is not None and dense.takes(batch):
                loss.add(dense.backward(*batch), batch[1].shape[0])
            else:
                with _lone_row_allowed(model) if rows_in(batch) == 1 else nullcontext():
                    scored = task._score(model, batch)
                scored.loss.backward()
                loss.add(scored.loss, scored.rows)
            if task.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(parameters, task.max_grad_norm)
            step()
        return TrainResult(loss=loss.value, examples=counter.rows())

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
        score, source = SplitScore(self.loss, self.metrics), as_source(getattr(data, split), model)
        for batch in batches(
            source, self.test_batch_size, shuffle=False, device=context.device, collate=self.collate
        ):
            score.add(self._score(model, batch))
        return score.result()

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

    def _score(self, model: nn.Module, batch: Any) -> Scored:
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
        check_shapes(self.loss, outputs, targets)
        loss = _field(result, "loss") if self.loss is None else self.loss(outputs, targets)
        return Scored(loss, outputs, targets, rows_in(batch if targets is None else targets))


@contextmanager
def _lone_row_allowed(model: nn.Module) -> Iterator[None]:
    """BatchNorm refuses one value a channel, so for a last batch of one it uses its statistics."""
    paused: list[nn.Module] = []

    def pause(layer: nn.Module, inputs: Any) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            paused.append(layer.eval())

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, BATCH_NORMS):
                hooks.enter_context(layer.register_forward_pre_hook(pause))
        yield
    for layer in paused:
        layer.train()


def _field(result: Any, name: str) -> Any:
    """A part of a model's output, if it has parts, as HuggingFace's do."""
    if isinstance(result, Tensor):
        return result
    return (
        result.get(name, result) if isinstance(result, Mapping) else getattr(result, name, result)
    )
