"""A `Trainer` for one call: on one device, without files, and apart from any cluster."""

import copy
import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from fedcore.context import Context
from fedcore.errors import InvalidTask
from fedcore.settings import did_you_mean
from fedcore_adapters.lightning.library import as_guest, extended, library_of
from fedcore_adapters.lightning.lightning_private import leave_signals_alone

_QUIET = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "inference_mode": False,  # Its tensors could not be trained by the worker's next turn.
}
_ONE_DEVICE = "A client trains on one device. Choose it with Federation(device=...)."
_NO_FILES = "Pass run_dir= and checkpointing= to the Federation, which keeps the global model."
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "accelerator": (("auto", "cpu"), _ONE_DEVICE),
    "devices": (("auto", 1), _ONE_DEVICE),
    "num_nodes": ((1,), _ONE_DEVICE),
    "strategy": (("auto",), _ONE_DEVICE),
    "enable_checkpointing": ((None, False), _NO_FILES),
    "default_root_dir": ((None,), _NO_FILES),
    "logger": ((None, False), "Pass a tracker to the Federation, in subscribers=."),
    "barebones": ((False,), "It would turn the metrics off, and the Trainer is quiet as it is."),
}
"""The arguments that are the federation's to decide: the values that agree with it, and why."""
_CONVERTING = {
    **dict.fromkeys(("64", "64-true"), torch.float64),
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
}


def parameters_of(library: Any) -> list[str]:
    return list(inspect.signature(library.Trainer).parameters)


def check_arguments(library: Any, arguments: Mapping[str, Any]) -> None:
    known = parameters_of(library)
    for name, value in arguments.items():
        if name not in known:
            raise InvalidTask(f"A Trainer has no argument {name!r}.{did_you_mean(name, known)}")
        if name in _FIXED and value not in _FIXED[name][0]:
            raise InvalidTask(f"LightningTask cannot take {name}={value!r:.60}. {_FIXED[name][1]}")
    for callback in _listed(arguments.get("callbacks")):
        if isinstance(callback, library.callbacks.Checkpoint):
            raise InvalidTask(f"{type(callback).__name__} would save each turn. {_NO_FILES}")


def check_precision(model: Any, precision: object) -> None:
    dtype = _CONVERTING.get(str(precision))
    if dtype and any(p.requires_grad and p.dtype is not dtype for p in model.parameters()):
        raise InvalidTask(
            f"precision={precision!r} would convert the weights at each client. Convert the model "
            f"itself first: model.to({dtype})."
        )


@contextmanager
def trainer_for(
    model: Any, arguments: Mapping[str, Any], context: Context, callbacks: Sequence[Any] = ()
) -> Iterator[Any]:
    library, device = library_of(model), context.device
    if arguments.get("accelerator") == "cpu" and device.type != "cpu":
        raise InvalidTask(f'accelerator="cpu", but the model is on {device}. {_ONE_DEVICE}')
    own = {name: value for name, value in arguments.items() if name not in _FIXED}
    # Callbacks and plugins remember, and the next turn is another client's.
    users = {key: copy.deepcopy(_listed(own.pop(key, None))) for key in ("callbacks", "plugins")}
    environments = import_module(f"{library.__name__}.plugins.environments")
    alone = extended(environments.LightningEnvironment, _OneProcess)()
    with as_guest(library), tempfile.TemporaryDirectory(prefix="fedcore-lightning-") as folder:
        trainer = library.Trainer(
            **_QUIET | own,
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            callbacks=[*users["callbacks"], *callbacks],
            plugins=[*users["plugins"], alone],
            logger=extended(library.loggers.logger.DummyLogger, _ProgressLogger)(context.log),
            enable_checkpointing=False,
            default_root_dir=folder,
        )
        leave_signals_alone(trainer)
        yield trainer


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class _OneProcess:
    """A cluster environment. Under Slurm or torchrun, Lightning would pick theirs."""

    def teardown(self) -> None:
        """Lightning's own takes WORLD_SIZE out of the environment."""


class _ProgressLogger:
    """A logger that publishes live progress. Its `experiment` takes any call, and does nothing."""

    def __init__(self, publish: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._publish = publish

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if name != "epoch":
                self._publish(name, value)
