"""Local differential privacy: each client noises its own update, so the server never sees it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import field, structs

from fedcore.formats import identifier
from fedcore.ports.plan import Plan
from fedcore.ports.stage import (
    Capability,
    ClientContext,
    ReceiveContext,
    ServerContext,
    Stage,
    Update,
)
from fedcore.ports.store import EventStore
from fedcore.privacy.budget import Budget, Exposure
from fedcore.privacy.clipping import clip_to, norm_of
from fedcore.privacy.gaussian import ClientLevelMechanism, ClippingStage
from fedcore.privacy.primitives import Keystream, new_key
from fedcore.privacy.randomness import KeyDeriver, salt_of, with_noise
from fedcore.privacy.repeats import Repeats
from fedcore.weights import Weights
from fedcore.weights.modules import named_tensors
from fedcore.work.notices import notice
from fedcore.work.validation import check_specs

SENSITIVITY = 2.0
"""Two clipped updates can be twice the clip apart."""


class LocalDP(ClientLevelMechanism, frozen=True, kw_only=True):
    """Hides all of a client's data, from the server too: each client noises its own update.

    Any change to a client's data is hidden, so the sensitivity is twice the clip. Sampling earns
    nothing, and every round is charged as if each client took part. Expect far more noise than with
    `CentralDP`.

    Sites take the noise multiplier from the coordinator. So this resists a server that is curious,
    and not one that lies, unless the site's policy requires the mechanism or has its own.
    """

    def adapt(self, plan: Plan) -> Plan:
        """Add clipping and noise at the client to a plan. The engine calls this."""
        plan = self._prepare(plan)
        budget = self._budget(plan, Exposure(sensitivity=SENSITIVITY))  # The server sampled them.
        stage = LocalNoise(
            clip=float(self.clip),
            local_buffers=self.buffers == "local",
            budget=budget,
            deriver=None if self.key is None else KeyDeriver(self.key),
        )
        return structs.replace(
            plan, protection=(*plan.protection, stage), stopping=(*plan.stopping, stage)
        )


@identifier("LocalNoise")
class LocalNoise(ClippingStage, frozen=True, kw_only=True):
    capabilities = Capability.ANNOUNCES | Capability.SENDS | Capability.RECEIVES | Capability.NOISES

    budget: Budget
    deriver: KeyDeriver | None = field(default=None, name="keyring")
    """No plain value, so it can reach the workers of a simulation but never a real site."""

    def settings(self) -> dict[str, Any]:
        return self.budget.settings() | {"clip": self.clip, "local_buffers": self.local_buffers}

    def stopping(self, round: int, store: EventStore) -> str | None:
        paid = Repeats(self.deriver).earlier(round + 1, store)
        return None if paid else self.budget.stopping(round, store)

    def announce(self, server: ServerContext) -> Weights:
        """Here the release is the clients' own, so it is paid for before it."""
        repeats = Repeats(self.deriver)
        release = repeats.mark_of(server.weights)
        repeat = repeats.of(server, release) is not None
        self.budget.charge(server, repeat=repeat, **repeats.marks(server, release))
        multiplier = self.budget.multiplier(server.store)
        salt = list("".join(salt_of(server.store)).encode())
        salted = {"salt": torch.tensor(salt)} if salt else {}
        return {"noise_multiplier": torch.tensor(multiplier, dtype=torch.float64), **salted}

    def send(self, update: Update, visit: ClientContext) -> Update:
        clip_to(update.delta, self.clip)
        deviation = float(visit.announced["noise_multiplier"]) * self.clip
        salt = [str(visit.announced["salt"].tolist())] if "salt" in visit.announced else []
        context = (visit.round, update.client, deviation, *salt)
        stream = Keystream((self.deriver or KeyDeriver()).key_for(update.delta, "noise", *context))
        for tensor in update.delta.values():
            tensor.copy_(with_noise(tensor, deviation, stream))
        return structs.replace(update, weight=min(update.examples, 1), counters={})

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        return structs.replace(update, weight=min(update.examples, 1), counters={})


@identifier("SiteNoise")
class SiteNoise(Stage, frozen=True, kw_only=True):
    """A site's own `LocalDP`. It noises the trained model itself, so all that the run's stages see
    is private already, and the upload has the form that the coordinator expects."""

    capabilities = Capability.WRAPS_TRAINING | Capability.NOISES

    clip: float
    noise_multiplier: float
    local_buffers: bool = False

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        yield
        layout, start = visit.layout, visit.weights
        travelling = layout.having("parameter", "buffer", "counter")
        live = {n: t.detach() for n, t in named_tensors(visit.model) if n in travelling}
        check_specs(live, travelling)
        noised = layout.having("parameter") if self.local_buffers else layout.averaged()
        specs = layout.deltas()
        delta = {n: live[n].to(specs[n].torch_dtype) - start[n] for n in noised}
        if not math.isfinite(norm_of(delta)):  # A rejection would tell of the data.
            notice(
                "update-not-finite",
                "The trained model had NaN or infinite values, so this site sent noise alone. "
                "Lower the learning rate, and check the data for NaN.",
            )
            delta = {name: torch.zeros_like(tensor) for name, tensor in delta.items()}
        clip_to(delta, self.clip)
        stream, deviation = Keystream(new_key()), self.noise_multiplier * self.clip
        for name, tensor in live.items():
            new = start[name]
            if name in delta:
                new = new + with_noise(delta[name], deviation, stream).to(new.device)
            # Noise can take a variance below zero, and BatchNorm would then give NaN for ever.
            tensor.copy_(new.abs() if name.endswith("running_var") else new)
