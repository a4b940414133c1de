"""All that fedcore takes from the private API of transformers and accelerate.

What a release lacks is left alone, so that a rename there never breaks an import here.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fedcore_adapters.huggingface.patching import patched


def has_own_code(model: Any) -> bool:
    return getattr(model, "_auto_class", None) is not None


def has_loaded_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def forget_device(arguments: Any) -> None:
    vars(arguments).pop("_setup_devices", None)


def use_only(arguments: Any, device: torch.device) -> None:
    vars(arguments).update(_setup_devices=device, _n_gpu=1)


@contextmanager
def accelerate_alone() -> Iterator[None]:
    """Keep Accelerate from joining the ranks of torchrun or MPI, which train different clients.

    It keeps the device and the precision in globals, which a `Trainer` overwrites, so those are
    put back afterwards.
    """
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from accelerate.utils import DistributedType

    with ExitStack() as stack:
        for kind in (PartialState, AcceleratorState, GradientState):
            shared = getattr(kind, "_shared_state", {})
            stack.callback(shared.update, dict(shared))
            stack.callback(shared.clear)
        if "_prepare_backend" in vars(PartialState):
            alone = (None, DistributedType.NO)
            stack.enter_context(patched(PartialState, "_prepare_backend", lambda *_, **__: alone))
        yield
