"""What surrounds each call of a HuggingFace trainer or tester."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from torch import nn

from fedcore.context import Context
from fedcore.errors import InvalidTask
from fedcore_adapters.huggingface.patching import Method, patched

_LOGGERS = ("transformers", "datasets")
_warned: set[tuple[str, int]] = set()


@contextmanager
def calling(model: nn.Module, context: Context) -> Iterator[None]:
    """Make HuggingFace's trainers behave as one client, on this thread, for one call of a trainer
    or a tester.

    | In a script | In this call |
    | --- | --- |
    | Logs are printed | They are `MetricRecorded` events, with `progress` set |
    | Progress bars | Are hidden |
    | Warnings that `transformers` or `datasets` log | Come once in each worker |
    | `seed=42` | Is `Context.seed`. Any other seed is mixed with that |
    | `output_dir` | Is a private folder, which is removed after the call |
    | `save_strategy` | Is "no", unless `load_best_model_at_end` needs checkpoints |
    | `push_to_hub` | Is off, since it would publish one client's update |
    | Devices | Only the client's device is used, even under torchrun or MPI |
    """
    from tqdm import tqdm

    with ExitStack() as stack:
        if find_spec("accelerate"):  # Without it there can be no `Trainer`.
            from fedcore_adapters.huggingface.trainers import as_client

            stack.enter_context(as_client(context))
        stack.enter_context(patched(tqdm, "__init__", _hidden_bar))
        stack.enter_context(_warning_once())
        stack.enter_context(_keeping_layout(model))
        yield


def _hidden_bar(original: Method, *args: Any, **kwargs: Any) -> None:
    original(*args, **{**kwargs, "disable": True})


@contextmanager
def _warning_once() -> Iterator[None]:
    """A warning that a script would print once would otherwise come for each client and round."""
    thread = threading.get_ident()

    def is_news(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno != logging.WARNING:
            return True
        seen = (record.pathname, record.lineno) in _warned
        _warned.add((record.pathname, record.lineno))
        return not seen

    handlers = [handler for name in _LOGGERS for handler in logging.getLogger(name).handlers]
    for handler in handlers:
        handler.addFilter(is_news)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_news)


@contextmanager
def _keeping_layout(model: nn.Module) -> Iterator[None]:
    """The server accepts only the tensors, and the dtypes, that the model started with."""
    adapted = _has_adapters(model)
    dtypes = [(each, each.dtype) for each in model.parameters() if each.requires_grad]
    yield
    if _has_adapters(model) and not adapted:
        raise InvalidTask(
            "Adapters were added to the model during the call, so the server does not have them. "
            "Give the federation get_peft_model(model, config), and drop peft_config=."
        )
    for parameter, dtype in dtypes:  # On a quantized base, TRL casts the adapters to bf16.
        if parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)


def _has_adapters(model: nn.Module) -> bool:
    return any("peft_config" in vars(module) for module in model.modules())
