"""A split's loss, accuracy and further metrics, the same however it is cut into batches."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional

from fedcore.errors import InvalidInput, InvalidTask
from fedcore.results import TestResult
from fedcore.settings.checks import number, whole_number
from fedcore.training.batches import IGNORED, parts_of
from fedcore.weights.torch_private import BATCH_NORMS
from fedcore.work.examples import rows_in
from fedcore.work.notices import notice

Criterion = Callable[..., Any]
"""A function of (outputs, targets)."""

_KEPT_BYTES = 1 << 30


class Scored(Struct, frozen=True):
    loss: Tensor
    outputs: Any
    targets: Any
    rows: int


def score_batch(loss: Criterion | None, model: nn.Module, batch: Any) -> Scored:
    inputs, named, targets = parts_of(batch, own_loss=loss is None)
    result = model(*inputs, **named)
    outputs = field_of(result, "logits")
    _check_shapes(loss, outputs, targets)
    value = field_of(result, "loss") if loss is None else loss(outputs, targets)
    return Scored(value, outputs, targets, rows_in(batch if targets is None else targets))


@contextmanager
def lone_row_allowed(model: nn.Module) -> Iterator[None]:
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


def field_of(result: Any, name: str) -> Any:
    """A part of a model's output, if it has parts, as HuggingFace's do."""
    if isinstance(result, Tensor):
        return result
    return (
        result.get(name, result) if isinstance(result, Mapping) else getattr(result, name, result)
    )


class Mean:
    """A weighted mean that reads its values in bulk, since each read waits for the device."""

    def __init__(self) -> None:
        self.weight = 0
        self._sum = 0.0
        self._unread: list[tuple[Any, int]] = []

    def add(self, value: Any, weight: int) -> None:
        if weight:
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


class SplitScore:
    """A function that need not be a mean over rows, such as an F1 score or a weighted loss, is
    called once, with the outputs of the whole split."""

    def __init__(self, loss: Criterion | None, metrics: Mapping[str, Criterion]) -> None:
        self._loss = loss
        self._whole = dict(metrics)
        if loss is not None and loss is not functional.cross_entropy:
            self._whole["loss"] = loss
        self._means = {"loss": Mean(), "accuracy": Mean()} | {name: Mean() for name in metrics}
        self._kept: list[Scored] = []
        self._bytes = self._rows = 0
        self._shifted: bool | None = None

    def add(self, batch: Scored) -> None:
        self._rows += batch.rows
        hits = self._hits(batch)
        if hits is not None and "accuracy" not in self._whole:
            self._means["accuracy"].add(int(hits.sum()) / max(len(hits), 1), len(hits))
        if "loss" not in self._whole:  # It is a mean over the targets that are not ignored.
            self._means["loss"].add(batch.loss, batch.rows if hits is None else len(hits))
        if self._whole:
            self._kept.append(batch)
            self._bytes += getattr(batch.outputs, "nbytes", 0)
        if self._bytes > _KEPT_BYTES:
            self._approximate("its outputs take more than 1 GiB")
            self._evaluate()

    def result(self) -> TestResult:
        self._evaluate()
        values = {name: mean.value for name, mean in self._means.items() if mean.weight}
        return TestResult(loss=values.pop("loss", None), metrics=values, examples=self._rows)

    def _evaluate(self) -> None:
        kept, self._kept, self._bytes = self._kept, [], 0
        try:
            parts = [_joined([(b.outputs, b.targets) for b in kept])] if kept else []
            sizes = [sum(batch.rows for batch in kept)][: len(parts)]
        except (RuntimeError, TypeError, ValueError):
            self._approximate("its batches' outputs cannot be joined")
            parts, sizes = [(b.outputs, b.targets) for b in kept], [b.rows for b in kept]
        for part, rows in zip(parts, sizes, strict=True):
            for name, function in self._whole.items():
                self._means[name].add(function(*part), rows)

    def _approximate(self, why: str) -> None:
        notice(
            "metric-approximate",
            f"LocalSGD gives {', '.join(self._whole)} as a mean over parts of a split, since "
            f"{why}. For the value of the whole split, write a tester of your own.",
        )

    def _hits(self, batch: Scored) -> Tensor | None:
        """Whether each prediction is right, if the outputs are scores of classes."""
        outputs, targets = batch.outputs, batch.targets
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            return None
        if (threshold := _threshold(self._loss)) is not None:
            binary = outputs.shape == targets.shape and ((targets == 0) | (targets == 1)).all()
            return ((outputs > threshold) == targets.bool()).flatten() if binary else None
        if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
            return None
        first = outputs.shape[:1] + outputs.shape[2:] == targets.shape
        last = outputs.shape[:-1] == targets.shape
        if first and (not last or _has_classes_first(self._loss)):
            outputs = outputs.movedim(1, -1)
        elif not last:
            return None
        if outputs.shape[-1] < 2:
            return None
        if (
            self._loss is None
            and targets.ndim == 2
            and self._is_shifted(batch.loss, outputs, targets)
        ):
            outputs, targets = outputs[:, :-1], targets[:, 1:]
        counted = (targets >= 0) & (targets != getattr(self._loss, "ignore_index", IGNORED))
        return (outputs.argmax(-1) == targets)[counted]

    def _is_shifted(self, loss: Tensor, outputs: Tensor, targets: Tensor) -> bool:
        """A language model scores each position against the next one's label."""
        if self._shifted is None and loss.isfinite().all():

            def error(scores: Tensor, labels: Tensor) -> float:
                own = functional.cross_entropy(
                    scores.flatten(0, 1).float(), labels.flatten().long()
                )
                return abs(float(own - loss))

            self._shifted = error(outputs[:, :-1], targets[:, 1:]) < error(outputs, targets)
        return bool(self._shifted)


class WeightedLoss:
    """A cross-entropy with a weight for each class. One that a mapping lacks weighs 1."""

    def __init__(self, loss: Any, weights: Sequence[float] | Mapping[int, float]) -> None:
        loss = nn.CrossEntropyLoss() if loss is functional.cross_entropy else loss
        if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss.weight is not None:
            raise InvalidInput(
                "class_weights needs the default loss, or a CrossEntropyLoss or NLLLoss that has "
                "no weights. Give any other loss its own, as in BCEWithLogitsLoss(pos_weight=...)."
            )
        self._loss = copy.deepcopy(loss)
        self._count = None if isinstance(weights, Mapping) else len(weights)
        items = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        self._weights = {
            whole_number("A key of class_weights", key, at_least=0): number(
                "Each of class_weights", weight, above=0
            )
            for key, weight in items
        }

    def __call__(self, outputs: Tensor, targets: Tensor) -> Any:
        if self._loss.weight is None:  # Only the outputs tell how many classes there are.
            classes, known = outputs.shape[1], self._count or max(self._weights, default=0) + 1
            if known > classes or self._count not in (None, classes):
                raise InvalidTask(
                    f"class_weights is for {known} classes, but the model scores {classes}. "
                    "Give one weight for each."
                )
            weights = [self._weights.get(each, 1.0) for each in range(classes)]
            dtype = torch.promote_types(outputs.dtype, torch.float32)
            self._loss.weight = outputs.new_tensor(weights, dtype=dtype)
        return self._loss(outputs.to(self._loss.weight.dtype), targets)


def are_not_classes(loss: Criterion | None, targets: Any) -> bool:
    """Whether the default loss would take floats for the classes' probabilities, though they
    are not. Torch computes something all the same.
    """
    floats = isinstance(targets, Tensor) and targets.is_floating_point()
    if loss is not functional.cross_entropy or not floats:
        return False
    if targets.ndim < 2 or targets.shape[1] == 1:
        return True
    sums = targets.sum(1)  # A row of zeros is padding.
    return bool((targets < 0).any() or (((sums - 1).abs() > 0.05) & (sums != 0)).any())


def check_targets(loss: Criterion | None, targets: Any) -> None:
    if are_not_classes(loss, targets):
        notice(
            "loss-mismatch",
            "The loss is the default cross-entropy, but the targets are floats that are not "
            "probabilities of classes. Pass LocalSGD(loss=...), such as mse_loss for numbers, or "
            "binary_cross_entropy_with_logits for yes or no.",
        )


def _check_shapes(loss: Criterion | None, outputs: Any, targets: Any) -> None:
    """(N, 1) against (N,) compares every row with every other."""
    if (
        isinstance(outputs, Tensor)
        and isinstance(targets, Tensor)
        and outputs.shape != targets.shape
        and outputs.numel() == targets.numel() > 1
        and (loss in _ELEMENTWISE or isinstance(loss, _ELEMENTWISE_LAYERS))
    ):
        notice(
            "shape-mismatch",
            f"The model's outputs have the shape {tuple(outputs.shape)} and the targets "
            f"{tuple(targets.shape)}, so the loss compares each row with all the others. "
            "Reshape one of them to match.",
        )


_ELEMENTWISE = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_ELEMENTWISE_LAYERS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


def _threshold(loss: Criterion | None) -> float | None:
    if loss is functional.binary_cross_entropy_with_logits or isinstance(
        loss, nn.BCEWithLogitsLoss
    ):
        return 0.0
    return 0.5 if loss is functional.binary_cross_entropy or isinstance(loss, nn.BCELoss) else None


def _has_classes_first(loss: Criterion | None) -> bool:
    own = (functional.cross_entropy, functional.nll_loss)
    return loss in own or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)


def _joined(parts: list[Any]) -> Any:
    """The batches as one, padded as `padded` would have padded their examples."""
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, Tensor):
        shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
        filler = 0 if first.is_floating_point() else IGNORED

        def widened(part: Tensor) -> Tensor:
            lacking = [
                n
                for axis in range(part.ndim - 1, 0, -1)
                for n in (0, shape[axis] - part.shape[axis])
            ]
            return functional.pad(part, lacking, value=filler) if any(lacking) else part

        return torch.cat(list(map(widened, parts)))
    if isinstance(first, Mapping):
        joined = {key: _joined([part[key] for part in parts]) for key in first}
        return joined if type(first) is dict else type(first)(**joined)
    if isinstance(first, tuple) or (isinstance(first, list) and isinstance(first[0], Tensor)):
        fields = [_joined(list(field)) for field in zip(*parts, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    return [item for part in parts for item in part]
