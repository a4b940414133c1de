"""A trainer that runs Opacus itself draws its batches and noise from torch's global generator.

That generator follows the run's seed, so whoever knows the seed could subtract the noise. At a
site such a trainer gets a secret state, and all others keep the seed and so the same bytes.
"""

import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fedcore.clients import ClientData
from fedcore.errors import InvalidTask
from fedcore.ports.executor import ProtocolConfig
from fedcore.work.notices import notice
from fedcore.work.seeding import loaders_in, seed_secretly


class PublicNoise(Exception):
    """Opacus was noticed only after the trainer had run from the seed. The turn must run again."""


class OpacusWatch:
    def __init__(self, terms: ProtocolConfig, device: torch.device) -> None:
        self._at_site = terms.raw_updates
        self._device = device
        self._used = False

    @contextmanager
    def watching(self, model: nn.Module, data: ClientData) -> Iterator[None]:
        """Wraps a call of the trainer, which may be the one to import Opacus."""
        thread, secret_seed = threading.get_ident(), None

        def found() -> None:
            nonlocal secret_seed
            self._used = True
            if self._at_site:
                seed_secretly(secrets.token_bytes(32), self._device, loaders_in(data))
                secret_seed = torch.initial_seed()

        # `make_private` wraps the model, or a copy of it, after any seeding by the trainer.
        def registered(parent: nn.Module, name: str, child: nn.Module) -> None:
            wraps = type(parent).__module__.startswith("opacus.grad_sample.")
            if wraps and threading.get_ident() == thread:
                found()

        if self._used:
            found()
        likely = self._at_site or "opacus" in sys.modules
        with register_module_module_registration_hook(registered) if likely else nullcontext():
            yield
        # Opacus's optimizer marks its parameters, even if nothing wraps the model.
        if "opacus" in sys.modules and any(hasattr(p, "summed_grad") for p in model.parameters()):
            self._used = True
        if self._used:
            self._check(secret_seed)

    def _check(self, secret_seed: int | None) -> None:
        if not self._at_site:
            notice(
                "seeded-noise",
                "The trainer uses Opacus, whose noise in a simulation follows the run's seed and "
                "so protects nothing from whoever knows it. At real sites it is secret. For "
                "secret noise here, and a budget for all rounds, use privacy.ExampleDP instead.",
            )
        elif secret_seed is None:
            raise PublicNoise
        elif secret_seed != torch.initial_seed():
            raise InvalidTask(
                "The trainer seeds torch's generator while it uses Opacus, so its noise could be "
                "drawn again and subtracted. Remove the call of manual_seed."
            )
