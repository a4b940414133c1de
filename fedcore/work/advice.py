"""What is worth a warning before the first round: a model or data that will not work as meant."""

from collections.abc import Iterator
from typing import Any

import torch

from fedcore.clients import ClientData
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Notice
from fedcore.work import gradient_hooks


def before_starting(setup: WorkerConfig, *, device_given: bool) -> Iterator[Notice]:
    """Yield a notice for each thing about the model, the device or the data that will not work as
    meant.
    """
    if hooked := gradient_hooks.left_behind(setup.model):
        yield Notice(
            "hook-dropped",
            f"A hook on the gradient of {hooked[0]!r} belongs to a library or cannot be pickled, "
            "so clients train without it. Register it inside the trainer.",
        )
    if setup.clients is not None and not device_given and setup.device == "cpu":
        kind = "cuda" if torch.cuda.device_count() else "mps" * torch.backends.mps.is_available()
        if kind:
            yield Notice(
                "gpu-unused",
                "A GPU is visible, but the model is on the CPU and so clients train there. Pass "
                f'device="{kind}" to use the GPU, or device="cpu" to go on without.',
            )
    central = setup.test_data
    if isinstance(central, ClientData) and central.val is None and central.test is None:
        yield Notice(
            "no-rows",
            "test_data is a ClientData with neither val nor test, so it is never tested. Pass the "
            "rows themselves, or ClientData(test=...).",
        )
    held = setup.clients.items() if isinstance(setup.clients, dict) else ()
    for client, data in (*held, (None, setup.test_data)):
        if any(map(_runs_dry, _splits(data))):
            yield Notice(
                "one-pass-data",
                f"{'test_data' if client is None else f'The data of client {client!r}'} is a "
                "generator or an iterator, which runs dry after one pass and cannot be resumed. "
                "Give list(...) of it, or a class whose __iter__ starts anew.",
            )
            break


def _splits(data: Any) -> tuple[Any, ...]:
    return (data.train, data.val, data.test) if isinstance(data, ClientData) else (data,)


def _runs_dry(rows: Any) -> bool:
    """A data set may be its own iterator, and yet start anew."""
    return isinstance(rows, Iterator) and not isinstance(rows, torch.utils.data.Dataset)
