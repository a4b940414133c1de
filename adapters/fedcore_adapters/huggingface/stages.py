"""Stages that carry a client's optimizer, and its learning-rate schedule, from round to round."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fedcore.errors import InvalidInput, InvalidTask
from fedcore.formats import identifier
from fedcore.ports.plan import ENDLESS
from fedcore.ports.stage import Capability, ClientContext, Stage, Update
from fedcore.strategies.steps import OptimizerStepHook, ParameterGroup
from fedcore_adapters.huggingface.patching import Method, patched


@identifier("KeepOptimizer")
class KeepOptimizer(Stage, frozen=True):
    """A stage that gives each client's optimizer the moments and step counts of its last accepted
    turn.

    It works with any `torch.optim.Optimizer`, in a `Trainer` or a plain loop, and across restarts.
    Settings, such as the rate, stay the script's own. Adam's moments take twice the size of the
    trainable weights, for each client.
    """

    capabilities = Capability.WRAPS_TRAINING | Capability.SENDS

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        with _Moments(visit).watching():
            yield

    def send(self, update: Update, visit: ClientContext) -> Update:
        _Moments.finish(update, visit).save()
        return update


class _Moments(OptimizerStepHook):
    def __init__(self, visit: ClientContext) -> None:
        super().__init__("KeepOptimizer", visit)
        self._optimizers: dict[str, Optimizer] = {}

    def before(self, groups: list[ParameterGroup], loss: Any) -> Any:
        for group in groups:
            for name, parameter in group.parameters.items():
                kind, state = self.visit.state.pop(name, (None, {}))
                if kind == type(group.optimizer).__name__:
                    group.optimizer.state[parameter] = _placed(state, parameter, group)
                self._optimizers[name] = group.optimizer
        return loss

    def save(self) -> None:
        for name, optimizer in self._optimizers.items():
            if state := optimizer.state.get(self.parameters[name]):
                self.visit.state[name] = (type(optimizer).__name__, state)


def _placed(state: dict[str, Any], parameter: Tensor, group: ParameterGroup) -> dict[str, Any]:
    """PyTorch wants step counts on the CPU, unless the whole step runs on the device."""
    on_device = group.settings.get("fused") or group.settings.get("capturable")
    return {
        key: value.to(parameter.device)
        if isinstance(value, Tensor) and (on_device or key != "step")
        else value
        for key, value in state.items()
    }


@identifier("LearningRateScope")
class LearningRateScope(Stage, frozen=True):
    """A stage that says whether `Trainer`'s warm-up and decay span each round or the whole run."""

    capabilities = Capability.WRAPS_TRAINING

    scope: Literal["round", "run"]
    """"round" is what happens without this stage. With "run", the schedule has `rounds` times the
    steps of one call, and a client that misses a round skips that stretch. A plain loop is then
    refused: compute its rate from `Context.round` and `Context.rounds` instead.
    """

    def __post_init__(self) -> None:
        if self.scope not in ("round", "run"):
            raise InvalidInput(f'There is no scope {self.scope!r}. Use "round" or "run".')

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        if self.scope == "round":
            yield
            return
        from transformers import Trainer

        if visit.context.rounds == ENDLESS:
            raise InvalidTask('LearningRateScope("run") needs a run with an end. Give it rounds=.')
        context, stretched = visit.context, list[LambdaLR]()

        def stretch(
            original: Method, trainer: Any, num_training_steps: int, *args: Any, **kwargs: Any
        ) -> Any:
            if trainer.lr_scheduler is not None:
                return trainer.lr_scheduler
            whole = original(trainer, num_training_steps * context.rounds, *args, **kwargs)
            if isinstance(whole, LambdaLR):
                done = num_training_steps * (context.round - 1)
                trainer.lr_scheduler = LambdaLR(whole.optimizer, whole.lr_lambdas, done - 1)
                stretched.append(trainer.lr_scheduler)
            return trainer.lr_scheduler

        with patched(Trainer, "create_scheduler", stretch):
            yield
        if not stretched:
            raise InvalidTask(
                'LearningRateScope("run") found no schedule to stretch. It needs a Trainer that '
                "makes its own from lr_scheduler_type, other than a plateau rule. In a plain "
                "loop, work out the rate from Context.round and Context.rounds."
            )
