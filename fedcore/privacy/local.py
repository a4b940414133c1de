"""Local differential privacy: each client noises its own update, so the server never sees it."""

from typing import Any

import torch
from msgspec import field, structs

from fedcore.formats import identifier
from fedcore.ports.plan import Plan
from fedcore.ports.stage import Capability, ClientContext, ReceiveContext, ServerContext, Update
from fedcore.privacy.budget import Budget, Exposure
from fedcore.privacy.clipping import clip_to
from fedcore.privacy.gaussian import ClippingStage, GaussianMechanism
from fedcore.privacy.primitives import Keystream
from fedcore.privacy.randomness import KeyDeriver, salt_of, with_noise
from fedcore.weights import Weights


class LocalDP(GaussianMechanism, frozen=True, kw_only=True):
    """Hides which of any two data sets a client has, even if it takes part in every round."""

    def adapt(self, plan: Plan) -> Plan:
        plan = self._prepare(plan)
        # Two clipped updates can be twice the clip apart, and the server knows whom it sampled.
        budget = self._budget(plan, Exposure(sensitivity=2.0))
        stage = LocalNoise(
            clip=float(self.clip),
            local_buffers=self.buffers == "local",
            budget=budget,
            deriver=None if self.key is None else KeyDeriver(self.key),
        )
        return structs.replace(
            plan, protection=(*plan.protection, stage), stopping=(*plan.stopping, budget)
        )


@identifier("LocalNoise")
class LocalNoise(ClippingStage, frozen=True, kw_only=True):
    capabilities = Capability.ANNOUNCES | Capability.SENDS | Capability.RECEIVES

    budget: Budget
    deriver: KeyDeriver | None = field(default=None, name="keyring")
    """No plain value, so it can reach the workers of a simulation but never a real site."""

    def settings(self) -> dict[str, Any]:
        return self.budget.settings() | {"clip": self.clip, "local_buffers": self.local_buffers}

    def announce(self, server: ServerContext) -> Weights:
        self.budget.charge(server)  # Here the release is the clients' own, so pay before it.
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
