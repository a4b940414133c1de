"""DP-SGD (Abadi et al., 2016) inside a trainer that knows nothing of it.

Each `backward()` leaves the clipped and noised gradient in place of the true one. All that the
trainer then does with it (any optimizer, more clipping, FedProx) is free. What could get around
the noise is refused: other batches, other steps, and weights that change in any other way.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedcore.errors import InvalidInput, InvalidTask
from fedcore.ports.stage import ClientContext
from fedcore.privacy.example.gradients import RowGradients, refuse_batch_norm
from fedcore.privacy.example.sampling import PoissonLoader, Sampling
from fedcore.weights.modules import named_tensors
from fedcore.work.attributes import same_values
from fedcore.work.notices import notice
from fedcore.work.steps import OptimizerStepHook, ParameterGroup

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_MEAN = (
    "ExampleDP needs a loss that is the mean, over the batch's rows, of a loss of each row alone"
)


class PrivateDescent(TorchFunctionMode):
    def __init__(
        self,
        visit: ClientContext,
        sampling: Sampling,
        loader: PoissonLoader,
        clip: float,
        add_noise: Callable[[Tensor, int], Tensor],
    ) -> None:
        """`add_noise` is given the flat sum of the clipped gradients, and the step's number."""
        super().__init__()
        self._visit = visit
        self._sampling = sampling
        self._loader = loader
        self._clip = clip
        self._add_noise = add_noise
        self._gradients = RowGradients(visit.model)
        self._all: list[Tensor] = list(visit.model.parameters())
        self._covered = {parameter for parameter in self._all if parameter.requires_grad}
        self._steps = 0
        self._last_sum: object = None

    @contextmanager
    def enforced(self) -> Iterator[None]:
        guard = _WeightGuard(self._visit, self._covered)
        try:
            with self._gradients.hooked(), guard.installed(), self:
                yield
        except (AttributeError, TypeError, ValueError, IndexError) as error:
            if self._steps or isinstance(error, InvalidInput):
                raise
            raise InvalidTask(
                "Under ExampleDP the trainer gets a DataLoader in place of its data, and must loop "
                f"over it. Before its first step, it failed with {error!r}."
            ) from error
        if self._steps != self._sampling.steps:
            raise self._miscounted(f"took {self._steps}")
        guard.check_unchanged(dict(named_tensors(self._visit.model)))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD:
            return self._step(args[0], lambda: func(*args, **kwargs))
        if func is functional.batch_norm and kwargs["training"]:
            raise refuse_batch_norm("BatchNorm in training mode")
        if getattr(func, "__name__", "").endswith("check_and_unscale_"):
            raise InvalidTask("ExampleDP's clip would remove a GradScaler's scale. Use bf16.")
        if func in _BY_CLASS and kwargs["reduction"] == "mean" and self._is_training(*args[:2]):
            return self._mean_of_rows(func, args, kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("reduction") == "sum" or func in (Tensor.sum, torch.sum):
            self._last_sum = result
        return result

    def _is_training(self, scores: Tensor, targets: Tensor) -> bool:
        return (
            bool(self._loader.waiting) and scores.requires_grad and not targets.is_floating_point()
        )

    def _mean_of_rows(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """torch divides by the batch's summed class weights, or by its targets that are not
        ignored, so one row would rescale all the others' gradients."""
        rows, targets = max(self._loader.waiting[0], 1), args[1]
        if targets.numel() % rows:
            raise InvalidTask(f"{_MEAN}. Use ignore_index rather than leave targets out.")
        losses: Tensor = func(*args, **kwargs | {"reduction": "none"}).reshape(rows, -1)
        counts = (targets != kwargs["ignore_index"]).reshape(rows, -1).sum(1).clamp(min=1)
        usual = 1 if kwargs["weight"] is None else kwargs["weight"].mean()
        mean: Tensor = (losses.sum(1) / counts).mean() / usual
        return mean

    def _step(self, loss: object, backward: Callable[[], None]) -> None:
        if not self._loader.waiting:
            raise InvalidTask(
                "ExampleDP draws the batches, and each is good for one backward(). The trainer "
                "must loop over the DataLoader that it is given, and not build its own."
            )
        if self._steps == self._sampling.steps:
            raise self._miscounted("takes more")
        if loss is self._last_sum:
            raise InvalidTask(f'{_MEAN}, and this one is a sum. Use reduction="mean".')
        drawn, earlier = self._loader.waiting.popleft(), [p.grad for p in self._all]
        self._steps += 1
        try:
            for parameter in self._all:
                parameter.grad = None
            with self._gradients.collecting(max(drawn, 1)) as by_row:
                backward()
            self._check(by_row)
        finally:
            for parameter, gradient in zip(self._all, earlier, strict=True):
                parameter.grad = gradient
        trained = [p for p in self._all if p.requires_grad]
        summed = _clipped_sum(trained, by_row if drawn else {}, self._clip)
        mean = self._add_noise(summed, self._steps) / self._sampling.batch_size
        for parameter, part in zip(trained, mean.split([p.numel() for p in trained]), strict=True):
            gradient = torch.empty_like(parameter).copy_(part.view(parameter.shape))
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _check(self, by_row: dict[Tensor, Tensor]) -> None:
        """The parameters hold the true gradient, of which the rows' may be only a part."""
        true = {p: p.grad for p in self._all if p.grad is not None}
        if not true.keys() <= self._covered:
            raise InvalidTask("Under ExampleDP, unfreeze layers before federating.")
        if self._steps == 1 and true:
            whole = {p: gradient.to_dense() for p, gradient in true.items()}
            lost = [g - by_row[p].mean(0) if p in by_row else g for p, g in whole.items()]
            if _squares(lost) > 1e-3 * _squares(whole.values()):
                notice(
                    "gradient-dropped",
                    "ExampleDP keeps only the gradient that reaches a parameter through a call of "
                    "its layer, and the trainer's loss has more. Give a penalty on the weights as "
                    "the optimizer's weight_decay, and call layers rather than read their weights.",
                )

    def _miscounted(self, what: str) -> InvalidTask:
        return InvalidTask(
            f"ExampleDP paid for {self._sampling.steps} steps in this turn, and the trainer "
            f"{what}. Call backward() once for each batch of the given loader, never stop early, "
            "and say what the loop does with ExampleDP(epochs=...) or ExampleDP(steps=...)."
        )


def _squares(gradients: Iterable[Tensor]) -> float:
    return sum(float(gradient.detach().norm()) ** 2 for gradient in gradients)


def _clipped_sum(parameters: list[Tensor], by_row: dict[Tensor, Tensor], clip: float) -> Tensor:
    """Flat, on the CPU. A row whose gradient is not finite counts as zero: rejecting the update
    would show that the row is there."""
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    rows = {p: by_row[p].reshape(-1, p.numel()).to(dtype) for p in parameters if p in by_row}
    sums = {}
    if rows:
        first = parameters[0].device  # A model may be spread over several cards.
        norms = torch.stack([each.norm(dim=1).to(first) for each in rows.values()]).norm(dim=0)
        if not (finite := norms.isfinite()).all():
            notice(
                "row-not-finite",
                "ExampleDP left out rows whose gradient was NaN or infinite. Check the data for "
                "NaN, and lower the learning rate.",
            )
            norms, rows = norms[finite], {p: each[finite.cpu()] for p, each in rows.items()}
        factors = (clip / (norms * (1 + 1e-5))).clamp(max=1)  # The margin is for rounding.
        sums = {p: (factors.to(each.device) @ each).cpu() for p, each in rows.items()}
    zeros = {p: torch.zeros(p.numel(), dtype=dtype) for p in parameters if p not in sums}
    return torch.cat([sums[p] if p in sums else zeros[p] for p in parameters])


class _WeightGuard(OptimizerStepHook):
    """Sees that the model's tensors change only in an optimizer's steps."""

    def __init__(self, visit: ClientContext, covered: set[Tensor]) -> None:
        names = [name for name, tensor in visit.tensors.items() if tensor in covered]
        super().__init__("ExampleDP", visit, names)
        self._expected = {name: tensor.detach().clone() for name, tensor in visit.tensors.items()}

    def before(self, groups: list[ParameterGroup], loss: Any) -> Any:
        self.check_unchanged(self.visit.tensors)
        return loss

    def after(self, group: ParameterGroup) -> None:
        self._expected |= {name: p.detach().clone() for name, p in group.parameters.items()}

    def check_unchanged(self, live: dict[str, Tensor]) -> None:
        for name, expected in self._expected.items():
            if name not in live or not same_values(expected, live[name].detach()):
                raise InvalidTask(
                    f"The trainer changed {name!r} other than by an optimizer's step, and "
                    "ExampleDP's noise does not cover that. Train the given model with a "
                    "torch.optim optimizer alone, and keep no running statistics in it."
                )
