"""`LightningTask`: a turn is one `fit` of a new `Trainer`."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import InvalidTask
from fedcore.metrics import Split
from fedcore.ports.model import Binding
from fedcore.ports.plan import ENDLESS
from fedcore.results import TestResult, TrainResult
from fedcore.settings import did_you_mean
from fedcore.work import notice
from fedcore_adapters.lightning import hyperparameters
from fedcore_adapters.lightning.callbacks import Continuation, PassTally
from fedcore_adapters.lightning.data import loader_of, private_copy, with_all_splits
from fedcore_adapters.lightning.library import extended, library_of, overrides
from fedcore_adapters.lightning.trainers import (
    check_arguments,
    check_precision,
    parameters_of,
    trainer_for,
)

_HOOKS = ("training_step", "configure_optimizers", "validation_step", "test_step")
_LIMITS = ("max_steps", "min_steps", "min_epochs", "max_time", "fast_dev_run")
_OF_TESTS = ("precision", "plugins", "callbacks", "deterministic", "benchmark", "inference_mode")


class LightningTask:
    """A task that trains a `LightningModule`, from `lightning` or `pytorch_lightning`.

    A turn is one `fit` of a new `Trainer`, from the global weights. So optimizers, schedulers,
    callbacks and `current_epoch` start afresh in each round, and `EarlyStopping` ends a turn, not
    the run. The `Trainer` prints nothing, writes no files, sets no signal handlers, and ignores
    Slurm and torchrun. Layers must exist before the run: build them in `__init__`, not in `setup`
    or `configure_model`.

    **Config.** A key of the federation's `config` sets that argument of the `Trainer`, or else that
    hyperparameter, in `hparams` or as an attribute. One that only `__init__` reads is refused.

    **Data.** A split is a loader, a data set, `(X, y)`, a list of batches or a
    `LightningDataModule`. A data module that is a client's whole data, in a list or a dict, also
    serves its validation and test rows. Elsewhere, write
    `ClientData(train=module, val=module, test=module)`. Each call sets up a shallow copy of it with
    the same random draws, so `random_split` splits alike in every round. A client weighs as much as
    its training rows.

    | Split | Step | Metrics |
    | --- | --- | --- |
    | "train" | `training_step` | All that `fit` logs |
    | "val" | `validation_step`, or else `test_step` | What it logs for the global model |
    | "test" | `test_step`, or else `validation_step` | The same |

    As in any `fit`, the "train" metrics include a validation of the client's own model on its
    `val`. `limit_val_batches=0` leaves that out.

    **Metrics** keep their names, and torchmetrics' objects work. A split's `loss` is the mean of
    what `training_step` returned in the last epoch, or what is logged under a name such as
    `val_loss` or `val/loss`. What Lightning hands to its logger is published as live progress, and
    calls on `self.logger.experiment` do nothing.

    These arguments are refused, because the federation decides them:

    | Instead of | Use |
    | --- | --- |
    | `accelerator`, `devices`, `strategy`, `num_nodes` | `device=` and `executor=` |
    | `logger` | `subscribers=` |
    | `ModelCheckpoint`, `enable_checkpointing` | `checkpointing=` |
    | `default_root_dir` | `run_dir=` |
    | A `precision` that converts the weights, unlike a mixed one | `model.to(dtype)` first |

    Args:
        keep_state: Make a client's turns one long `fit`. Its optimizers, schedulers,
            `current_epoch` and `global_step` go on from its last turn, through restarts too, and
            `trainer.max_epochs` is that of the whole run. Callbacks still start afresh. Only
            `max_epochs` and `limit_train_batches` may then set a turn's length. A changed
            hyperparameter restarts the schedulers, and the optimizers keep their moments.
        **trainer_arguments: Arguments of Lightning's `Trainer`. `max_epochs`, by default 1, and
            `max_steps` count within a turn.
    """

    framework = "pytorch"

    def __init__(self, *, keep_state: bool = False, **trainer_arguments: Any) -> None:
        self._keep_state = keep_state
        self._arguments = trainer_arguments
        self._hooks: dict[str, Callable[..., Any]] = {}

    @property
    def tests(self) -> bool:
        """Whether the module has a `validation_step` or a `test_step`."""
        return bool({"validation_step", "test_step"} & self._hooks.keys())

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The code and the settings that a resumed run compares with what it had."""
        own = {"keep_state": self._keep_state, **self._arguments}
        return self._hooks | {"Trainer": functools.partial(LightningTask, **own)}

    def bind(self, model: Any, clients: Mapping[Any, ClientData] | None, seed: int) -> Binding:
        """Return a copy of the task that knows the module's steps, and the splits of each data
        module.
        """
        library, task = library_of(model), copy.copy(self)
        own = [hook for hook in _HOOKS if overrides(model, library.LightningModule, hook)]
        task._hooks = {hook: getattr(type(model), hook) for hook in own}
        for hook in {*_HOOKS[:2]}.difference(own):
            raise InvalidTask(f"{type(model).__name__} has no {hook}(), and so cannot be trained.")
        if isinstance(clients, dict):
            clients = {name: with_all_splits(library, data) for name, data in clients.items()}
        return Binding(task, model, clients)

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidTask` for an argument or a key of `config` that cannot take effect."""
        library, title = library_of(model), type(model).__name__
        arguments, values = self._split(model, config)
        known = hyperparameters.names_of(model)
        for key in values:
            if key not in known:
                raise InvalidTask(
                    f"config has the key {key!r}, which is neither an argument of a Trainer nor a "
                    f"hyperparameter of {title}."
                    + did_you_mean(key, [*known, *parameters_of(library)])
                )
            if not hyperparameters.is_read(model, key):
                raise InvalidTask(
                    f"config has the key {key!r}, but no method of {title} names it after "
                    f"__init__. Read self.hparams.{key} where it is used, or remove the key."
                )
        check_arguments(library, arguments)
        check_precision(model, arguments.get("precision"))
        for name in arguments.keys() & set(_LIMITS if self._keep_state else ()):
            raise InvalidTask(
                f"keep_state=True goes on from epoch to epoch, and cannot take {name}. Set a "
                "turn's length with max_epochs and limit_train_batches."
            )
        may_stop = arguments.keys() & {*_LIMITS, "callbacks"} and not self._keep_state
        if arguments["max_epochs"] == -1 and not may_stop:
            raise InvalidTask("With max_epochs=-1 a turn has no length. Give it a turn's epochs.")

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        """Run one `fit` on a client's data."""
        library = library_of(model)
        arguments, values = self._split(model, config)
        callbacks = [tally := extended(library.Callback, PassTally)()]
        if self._keep_state:
            saved, epochs = context.state.setdefault("lightning", {}), arguments["max_epochs"]
            settings = repr(sorted(values.items()))
            callbacks += [extended(library.Callback, Continuation)(saved, epochs, settings)]
            arguments["max_epochs"] = -1 if context.rounds == ENDLESS else epochs * context.rounds
        if isinstance(data.train, library.LightningDataModule):
            given = {"datamodule": private_copy(data.train, context)}
        else:
            given = {"train_dataloaders": loader_of(data.train, data.batch_size, shuffle=True)}
            if data.val is not None and "validation_step" in self._hooks:
                given["val_dataloaders"] = loader_of(data.val, data.batch_size, shuffle=False)
        with _prepared(model, values), trainer_for(model, arguments, context, callbacks) as trainer:
            trainer.fit(model, **given)
            logged = dict(trainer.callback_metrics)
        idle = any(each.interval == "epoch" for each in trainer.lr_scheduler_configs)
        if idle and context.round > 1 and trainer.current_epoch <= 1 and not self._keep_state:
            notice(
                "schedule-restarts",
                "The module's scheduler steps after each epoch, but every turn has one epoch and a "
                "new scheduler, so the rate never changes. Pass LightningTask(keep_state=True).",
            )
        loss = tally.loss()
        loss = _logged_loss(logged, "train") if loss is None else loss
        return TrainResult(loss, logged, tally.rows(trainer.train_dataloader))

    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        """Run `validate` or `test` on one split of a client's data."""
        library, rows = library_of(model), getattr(data, split)
        arguments, values = self._split(model, config)
        limit = arguments.get(f"limit_{split}_batches") or None  # 0 only spares `fit` its own.
        arguments = {name: arguments[name] for name in _OF_TESTS if name in arguments}
        arguments |= {"limit_val_batches": limit, "limit_test_batches": limit}
        validates = "validation_step" in self._hooks and (
            split == "val" or "test_step" not in self._hooks
        )
        tally, stage = extended(library.Callback, PassTally)(), "val" if validates else "test"
        if isinstance(rows, library.LightningDataModule):
            given = {"datamodule": private_copy(rows, context, split)}
        else:
            given = {"dataloaders": loader_of(rows, data.batch_size, shuffle=False)}
        with _prepared(model, values), trainer_for(model, arguments, context, [tally]) as trainer:
            (trainer.validate if validates else trainer.test)(model, **given, verbose=False)
            logged = dict(trainer.callback_metrics)
        loss = _logged_loss(logged, stage)
        loaders = trainer.val_dataloaders if validates else trainer.test_dataloaders
        return TestResult(tally.loss() if loss is None else loss, logged, tally.rows(loaders))

    def _split(self, model: Any, config: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """The `Trainer`'s arguments, and the module's hyperparameters."""
        known = parameters_of(library_of(model))
        arguments = self._arguments | {k: v for k, v in config.items() if k in known}
        if arguments.get("max_epochs") is None:
            limited = arguments.get("max_steps", -1) != -1 or arguments.get("max_time")
            arguments["max_epochs"] = -1 if limited else arguments.get("min_epochs") or 1
        return arguments, {k: v for k, v in config.items() if k not in known}


def _logged_loss(logged: Mapping[str, Any], stage: str) -> Any:
    """As in `val_loss`, `validation/loss` or `loss/val`."""
    words = {"train": ["train", "training"], "val": ["val", "valid", "validation"]}.get(stage)
    forms = ("{}_loss", "{}/loss", "loss/{}", "loss_{}", "loss")
    names = [form.format(word) for form in forms for word in words or [stage]]
    return next((logged[name] for name in names if name in logged), None)


@contextmanager
def _prepared(model: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """With these hyperparameters, and with torchmetrics' counts kept to this call."""
    metrics: list[Any] = [m for m in model.modules() if hasattr(m, "distributed_available_fn")]
    for metric in metrics:  # Any other rank is training another client.
        metric.distributed_available_fn = bool
    with hyperparameters.overridden(model, values):
        yield
    for metric in metrics:
        metric.reset()
