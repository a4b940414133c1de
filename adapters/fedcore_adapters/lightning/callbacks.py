"""The callbacks of a turn. `library.extended` makes Lightning's own of them."""

from collections.abc import Mapping
from typing import Any

from fedcore.work import length_of, rows_in


class PassTally:
    """Counts the rows of a pass, and averages the losses that the last epoch's steps returned."""

    def __init__(self) -> None:
        self._most = self._rows = self._weight = 0
        self._total: Any = 0.0

    def rows(self, loaders: Any) -> int:
        """All of the loaders', if they tell, though a limit on batches may have left some out."""
        several = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
        several = several if isinstance(several, list | tuple) else [several]
        lengths = [length_of(each) if hasattr(each, "dataset") else None for each in several]
        return self._most if None in lengths else sum(filter(None, lengths))

    def loss(self) -> float | None:
        return float(self._total) / self._weight if self._weight else None

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._rows, self._weight, self._total = 0, 0, 0.0

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None and module.automatic_optimization:
            loss = loss * trainer.accumulate_grad_batches  # Lightning has divided it.
        self._count(batch, loss)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, *place: int
    ) -> None:
        if trainer.state.fn != "fit":
            self._count(batch, outputs.get("loss") if isinstance(outputs, Mapping) else None)

    on_test_batch_end = on_validation_batch_end

    def _count(self, batch: Any, loss: Any) -> None:
        self._rows += (rows := rows_in(batch))
        self._most = max(self._most, self._rows)
        if hasattr(loss, "detach"):
            self._total = self._total + loss.detach().float().mean() * rows
            self._weight += rows


class Continuation:
    """Makes a client's turns one long `fit`, which is interrupted after each turn's epochs."""

    def __init__(self, saved: dict[str, Any], epochs: int, settings: str) -> None:
        """`settings` stands for the hyperparameters, so that a change of them is noticed."""
        self._saved, self._left, self._settings = saved, epochs, settings

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if not (saved := self._saved):
            return
        for counter, state in zip(_counters(trainer), saved["counters"], strict=True):
            counter.load_state_dict(state)
        trainer.precision_plugin.load_state_dict(saved["precision"])
        same = saved["settings"] == self._settings
        for optimizer, state in zip(trainer.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(
                state if same else optimizer.state_dict() | {"state": state["state"]}
            )
        for each, state in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=True):
            if same:
                each.scheduler.load_state_dict(state)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._left -= 1
        trainer.should_stop |= not self._left

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._saved.update(
            settings=self._settings,
            counters=[counter.state_dict() for counter in _counters(trainer)],
            precision=trainer.precision_plugin.state_dict(),
            optimizers=[optimizer.state_dict() for optimizer in trainer.optimizers],
            schedulers=[each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        )


def _counters(trainer: Any) -> list[Any]:
    """What `current_epoch` and `global_step` are read from."""
    epochs = trainer.fit_loop.epoch_loop
    return [
        trainer.fit_loop.epoch_progress,
        epochs.automatic_optimization.optim_progress,
        epochs.manual_optimization.optim_step_progress,
    ]
