"""Making each `Trainer` that a call builds behave as one client among many.

Importing this module imports `Trainer`, which takes seconds.
"""

import copy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.state import PartialState
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import SaveStrategy

from fedcore import seeds
from fedcore.context import Context
from fedcore.errors import InvalidTask
from fedcore.work import notice, slow_matmuls
from fedcore_adapters.huggingface import transformers_private
from fedcore_adapters.huggingface.patching import Method, patched

_DEFAULT_SEED = 42


@contextmanager
def as_client(context: Context) -> Iterator[None]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedcore-trainer-"))
        call = _Call(context, Path(folder))
        stack.enter_context(transformers_private.accelerate_alone())
        stack.enter_context(patched(TrainingArguments, "__post_init__", call.build_arguments))
        stack.enter_context(patched(Trainer, "__init__", call.build_trainer))
        # A model card takes a pass over the data and requests to the hub, and nobody would read it.
        for base in _sentence_trainers():
            stack.enter_context(patched(base, "add_model_card_callback", lambda *_: None))
        yield


class _Call:
    def __init__(self, context: Context, folder: Path) -> None:
        self._context = context
        self._folder = folder
        self._seeds = {context.seed}

    def build_arguments(self, original: Method, arguments: TrainingArguments) -> None:
        # The constructor refuses bf16, which is TRL's default, unless it is told of the CPU.
        self._choose_device(arguments)
        with self._staying_on_card():
            original(arguments)
        self._adapt(arguments)

    def build_trainer(
        self,
        original: Method,
        trainer: Trainer,
        model: Any = None,
        args: TrainingArguments | None = None,
        *more: Any,
        **named: Any,
    ) -> None:
        if model is None:
            raise InvalidTask(
                "Trainer was given no model, so it would train one of its own that is never "
                "federated. Pass the function's model as model=, in place of model_init=."
            )
        if args is not None:
            if not Path(args.output_dir or "").is_relative_to(self._folder):
                # Made outside this call, these belong to the host and to every other client.
                args = copy.copy(args)
                self._choose_device(args)
                args.dataloader_pin_memory &= not args.use_cpu
                transformers_private.forget_device(args)
            self._adapt(args)
        original(trainer, model, args, *more, **named)
        if self._context.device.type == "cpu" and trainer.args.bf16:
            slow_matmuls(torch.bfloat16)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_Relay(self._context))

    def _adapt(self, arguments: TrainingArguments) -> None:
        """Adapting the same arguments again changes nothing more."""
        if not Path(arguments.output_dir or "").is_relative_to(self._folder):
            arguments.output_dir = tempfile.mkdtemp(dir=self._folder)
        if not arguments.load_best_model_at_end:
            arguments.save_strategy = SaveStrategy.NO
        arguments.push_to_hub = False  # It would publish a single client's update.
        arguments.disable_tqdm = True
        arguments.seed = self._own(arguments.seed)
        if arguments.data_seed is not None:
            arguments.data_seed = self._own(arguments.data_seed)
        with self._staying_on_card():
            arguments.device  # noqa: B018  The first reading sets Accelerate up.
        if (device := self._context.device).type != "cpu":
            # Left alone, every worker would spread its model over all the accelerators.
            transformers_private.use_only(arguments, device)
            PartialState().device = device

    def _choose_device(self, arguments: TrainingArguments) -> None:
        device = self._context.device
        if arguments.use_cpu and device.type != "cpu":
            notice(
                "device-overridden",
                f"TrainingArguments has use_cpu=True, but this client trains on {device}. "
                'Give the federation device="cpu", or leave use_cpu out.',
            )
        arguments.use_cpu = device.type == "cpu"

    def _staying_on_card(self) -> AbstractContextManager[None]:
        """Setting up, transformers makes the first card current, which also takes memory there."""
        module = torch.get_device_module(self._context.device)
        if not hasattr(module, "set_device"):
            return nullcontext()
        return patched(module, "set_device", lambda *_: None)

    def _own(self, seed: int) -> int:
        """A script's fixed seed would repeat the same batches and dropout in every round."""
        if seed == _DEFAULT_SEED:
            return self._context.seed
        if seed not in self._seeds:
            self._seeds.add(seed := seeds.derive(self._context.seed, f"trainer {seed}") % 2**32)
        return seed


class _Relay(TrainerCallback):
    """Publishes what `Trainer` would print."""

    def __init__(self, context: Context) -> None:
        self._log = context.log

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for name, value in (kwargs.get("logs") or {}).items():
            self._log(name, value)


def _sentence_trainers() -> list[type]:
    if (library := sys.modules.get("sentence_transformers")) is None:
        return []
    lineage = library.SentenceTransformerTrainer.__mro__
    return [base for base in lineage if "add_model_card_callback" in vars(base)]
