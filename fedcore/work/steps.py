"""Watching the optimizer steps of a trainer that knows nothing of it.

PyTorch calls its global step hooks for every optimizer in the process, and the host may be
training something of its own. So a hook sees only steps that its own thread takes on the
federated parameters of its own model, and the hooks are there only while a trainer runs.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fedcore.errors import InvalidTask
from fedcore.ports.stage import ClientContext, Update
from fedcore.work.locks import ProcessLock

Call = tuple[tuple[Any, ...], dict[str, Any]]


class ParameterGroup(NamedTuple):
    """The federated parameters of one of an optimizer's groups, and the group's settings."""

    optimizer: Optimizer
    settings: dict[str, Any]
    parameters: dict[str, Tensor]

    @property
    def lr(self) -> float:
        """An optimizer that picks its own rate counts as having a rate of 1."""
        lr = self.settings.get("lr")
        return 1.0 if lr is None else float(lr)

    @property
    def gradient_scale(self) -> float:
        """A gradient scaler leaves it to a fused optimizer to divide the gradients by this."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else float(scale)


class OptimizerStepHook:
    """Acts on each optimizer step of a trainer, without any change to the trainer.

    Subclass it, and override `before` or `after`. Enter `watching` in your stage's `training`, and
    call `finish` in its `send`. It sees only the steps that the turn's own thread takes on the
    federated model.
    """

    def __init__(
        self, algorithm: str, visit: ClientContext, names: Iterable[str] | None = None
    ) -> None:
        """`algorithm` names the strategy in errors. `names` are the tensors to watch, by default
        the parameters that travel.
        """
        self.visit = visit
        names = visit.layout.having("parameter") if names is None else names
        self.parameters = {name: visit.tensors[name] for name in names}
        self._algorithm = algorithm
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._stepped = False
        self._depth = 0  # An optimizer's step may call its base class's or an inner optimizer's.

    def before(self, groups: list[ParameterGroup], loss: Any) -> Any:
        """Called when the gradients are ready. `loss` is what the step's closure gave, or None, and
        is to be returned.
        """
        return loss

    def after(self, group: ParameterGroup) -> None:
        """Called when the optimizer has moved this group's parameters."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the steps inside this block, and then keep the hook for `finish`."""
        with self.installed():
            yield
        self.visit.memory["hook"] = self

    def installed(self) -> AbstractContextManager[None]:
        """Watch the steps inside this block, for a caller that keeps the hook itself."""
        return _HOOKS.serving(self)

    @classmethod
    def finish(cls, update: Update, visit: ClientContext) -> Self:
        """Return the hook that watched this turn, after `check`."""
        self: Self = visit.memory.pop("hook")
        self.check(had_rows=update.examples > 0)
        return self

    def check(self, *, had_rows: bool) -> None:
        """Raise `InvalidTask` if the trainer's steps were not seen, since the strategy would then
        silently be FedAvg.
        """
        if self._depth:
            raise InvalidTask(
                f"{self._algorithm} lost count of the steps, because the trainer caught an error "
                "from inside optimizer.step(). Let that error end the trainer."
            )
        if had_rows and not self._stepped:
            raise InvalidTask(
                f"{self._algorithm} works through the trainer's optimizer, but the trainer never "
                "called step() of a torch.optim.Optimizer on the model's parameters. Train the "
                "model that is passed in, in the calling thread and with such an optimizer, "
                "or choose a strategy that needs none, such as FedAvg."
            )

    def _groups(self, optimizer: Optimizer) -> list[ParameterGroup]:
        names = self._names
        groups = (
            ParameterGroup(
                optimizer, group, {names[id(p)]: p for p in group["params"] if id(p) in names}
            )
            for group in optimizer.param_groups
        )
        return [group for group in groups if group.parameters]

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not (groups := self._groups(optimizer)):
            return args, kwargs
        self._depth += 1
        if self._depth > 1 or _overflowed(optimizer):
            return args, kwargs

        def adjusted(closure: Callable[[], Any]) -> Callable[[], Any]:
            return lambda: self.before(groups, closure())

        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": adjusted(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):  # The first is the optimizer.
            return (args[0], adjusted(args[1]), *args[2:]), kwargs
        self.before(groups, None)
        return args, kwargs

    def _leave(self, optimizer: Optimizer) -> None:
        if not (groups := self._groups(optimizer)):
            return
        self._depth -= 1
        if self._depth:
            return
        self._stepped = True
        if not _overflowed(optimizer):
            for group in groups:
                self.after(group)


def _overflowed(optimizer: Optimizer) -> bool:
    """Whether a gradient scaler is telling a fused optimizer to skip this step."""
    return bool(getattr(optimizer, "found_inf", False))


class _GlobalHooks:
    """One pair of PyTorch's global hooks, which serves every `OptimizerStepHook`.

    PyTorch iterates over its hooks without a lock. Removing one of several would break an iteration
    that another thread has begun, while a single one can come and go safely.
    """

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._hooks: tuple[tuple[int, OptimizerStepHook], ...] = ()
        self._handles: list[Any] = []

    @contextmanager
    def serving(self, hook: OptimizerStepHook) -> Iterator[None]:
        with self._lock:
            self._hooks = (*self._hooks, (threading.get_ident(), hook))
            self._handles = self._handles or [
                register_optimizer_step_pre_hook(self._before),
                register_optimizer_step_post_hook(self._after),
            ]
        try:
            yield
        finally:
            with self._lock:
                self._hooks = tuple(pair for pair in self._hooks if pair[1] is not hook)
                while self._handles and not self._hooks:
                    self._handles.pop().remove()

    def _of_this_thread(self) -> list[OptimizerStepHook]:
        return [hook for thread, hook in self._hooks if thread == threading.get_ident()]

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        for hook in self._of_this_thread():
            args, kwargs = hook._enter(optimizer, args, kwargs)
        return args, kwargs

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for hook in self._of_this_thread():
            hook._leave(optimizer)


_HOOKS = _GlobalHooks()
