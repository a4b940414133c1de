"""Reporting what a client's turn drops or does slowly, as notices."""

from collections.abc import Sequence

import torch
from torch import nn

from fedcore import codec
from fedcore.metrics import MAX_METRICS, numbers
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.model import ModelHolder
from fedcore.results import TestResult, TrainResult
from fedcore.weights import torch_private
from fedcore.work.notices import notice
from fedcore.work.replica import Trained


def dynamic_to_send(trained: Trained, terms: ProtocolConfig) -> bytes | None:
    """The outcome's `dynamic`. All else that the trainer changed and that stays is reported."""
    if trained.frozen:
        layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in trained.frozen))
        patterns = layers if len(layers) <= 4 else sorted({n.partition(".")[0] for n in layers})
        notice(
            "frozen-changed",
            f"The trainer changed {_listed(trained.frozen)}, frozen when the federation was built, "
            f"so that work is dropped. Pass also_federate={patterns[:8]}.",
        )
    if trained.attributes:
        notice(
            "attribute-changed",
            f"The trainer changed the model's {_listed(trained.attributes)}, which is not in its "
            "state_dict and so is dropped after each turn. Change layers before federating. Make "
            "state a persistent buffer to federate it, keep it in Context.state, or put "
            '"cache" in its name if it may be lost.',
        )
    if trained.dynamic and not terms.dynamic_state:
        notice(
            "state-not-federated",
            f"The model's {_listed(list(trained.dynamic))} is extra state, or a buffer that began "
            "infinite or changed its shape. That cannot travel under privacy, a robust rule or "
            "local layers, nor to a coordinator of release 0.1.0, so changes to it are dropped. "
            "Run one batch through the model before federating it, and keep state in buffers.",
        )
    return codec.encode(trained.dynamic) if trained.dynamic and terms.dynamic_state else None


def metrics_of(result: TrainResult | TestResult) -> dict[str, float]:
    dropped: list[str] = []
    found = numbers(result.loss, result.metrics, dropped)
    for name in dropped[:3]:
        notice(
            "metric-dropped",
            f"The metric {name!r} is dropped. Report up to {MAX_METRICS} metrics in a dict, each "
            "one number; for a vector, a dict of its entries.",
            name,
        )
    return found


def slow_dtype(model: nn.Module) -> torch.dtype | None:
    """A dtype of the model's matrices that torch multiplies slowly on this CPU, if there is one."""
    if isinstance(model, ModelHolder):  # Another library does the arithmetic.
        return None
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.ndim > 1}
    return next(filter(torch_private.is_slow_on_this_cpu, dtypes), None)


def slow_matmuls(dtype: torch.dtype) -> None:
    """Report that the turn multiplies matrices of this dtype on the CPU. The run warns if this CPU
    is slow at that.
    """
    if torch_private.is_slow_on_this_cpu(dtype):
        notice(
            "slow-dtype",
            f"This CPU has no instructions for {str(dtype).removeprefix('torch.')}, so matrix "
            "products in it are many times slower. Use float32, or decorate the trainer and the "
            "tester with @fedcore.training.float32_matmuls().",
        )


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
