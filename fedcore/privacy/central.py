"""Central differential privacy at the level of a client (McMahan et al., 2018)."""

import math
from typing import Any

from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore.formats import identifier
from fedcore.ports.plan import Plan
from fedcore.ports.policy import SampleRequest
from fedcore.ports.stage import ServerContext, Stage, Total
from fedcore.ports.store import EventStore
from fedcore.privacy.budget import Budget, Exposure
from fedcore.privacy.clipping import REACH, VOTE, AdaptiveClipping, Clip, norm_of
from fedcore.privacy.compatibility import refuse, require_plain_sum
from fedcore.privacy.gaussian import ClientLevelMechanism
from fedcore.privacy.primitives import Keystream
from fedcore.privacy.randomness import KeyDeriver, coin_flips, salt_of, with_noise
from fedcore.privacy.repeats import Repeats
from fedcore.settings.checks import make_plain, whole_number
from fedcore.weights import Weights, as_real


class SimulatedCohort(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Gives the mean only the noise that it would have in a larger deployment.

    The run trains with your real cohort. **This is a simulation, and the model is not private at
    the stated epsilon.** The budget applies to the metric `simulated_epsilon`, while `PrivacySpent`
    and `epsilon` still tell the true, far larger loss.
    """

    cohort: int
    """The expected cohort of that deployment."""
    population: int
    """Its number of clients."""

    def __post_init__(self) -> None:
        make_plain(self)
        whole_number("cohort", self.cohort, at_least=1)
        whole_number("population", self.population, at_least=self.cohort)


class CentralDP(ClientLevelMechanism, frozen=True, kw_only=True):
    """Hides each client from whoever sees the models. The server is trusted to add the noise.

    Clients are drawn by secret coins, so `cohort` is the expected size. Their clipped updates are
    summed with equal weights, and the noised sum is divided by `cohort` (McMahan et al., 2018).
    `quorum` does not apply. The noise in the mean falls with the cohort's size, so useful models
    need cohorts of hundreds.

    It logs these "train" metrics, all computed from noised values:

    - `epsilon`: what has been spent so far.
    - `clip`: this round's clip.
    - `clipped_fraction`: the share of the expected cohort that was clipped. With a fixed clip it
      costs no budget, because the count travels in the room that an unclipped update leaves under
      the clip. In return its noise is `3 * noise_multiplier / cohort`, a missing client counts as
      clipped, and an update above 94% of the clip counts as partly clipped.
    - `signal_to_noise`: the norm of the sum over that of its noise. The estimate is rough below
      about `(2 / parameters) ** 0.25`.

    It raises `UnsoundMix` with:

    - Robust rules, `FedBuff` and `FedDyn`, which use single updates while only the sum is noised.
    - Any sampler but `Poisson`, which would earn no amplification and let one client displace
      others.
    - Deadlines, over-selection and other pacing, where one client's speed decides whether another
      counts. `client_timeout` is fine.
    - A schedule for the cohort, since the noise and the divisor are fixed for one rate.
    """

    adaptive: AdaptiveClipping | None = None
    """Moves the clip from round to round, so that `clip` is only the first round's."""
    simulate: SimulatedCohort | None = None
    """Adds only the noise of a larger deployment, and so gives up the guarantee."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, kind in (("adaptive", AdaptiveClipping), ("simulate", SimulatedCohort)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise InvalidInput(f"{name} must be {kind.__name__}(...) or None, not {value!r}.")

    def adapt(self, plan: Plan) -> Plan:
        """Add secret sampling, clipping and noise to a plan. The engine calls this."""
        plan = self._prepare(plan)
        require_plain_sum("CentralDP", plan)
        _require_independent_clients(plan)
        cohort = min(plan.cohort or plan.population, plan.population)
        exposure, simulated = Exposure(rate=cohort / plan.population), None
        if self.simulate:
            exposure = structs.replace(exposure, sensitivity=int(self.simulate.cohort) / cohort)
            simulated = Exposure(rate=float(self.simulate.cohort / self.simulate.population))
        deriver = KeyDeriver(self.key)
        noise = CentralNoise(
            budget=self._budget(plan, exposure, simulated), divisor=cohort, deriver=deriver
        )
        adaptive = structs.asdict(self.adaptive) if self.adaptive else {}
        clip = Clip(
            clip=float(self.clip),
            local_buffers=self.buffers == "local",
            **{name: float(value) for name, value in adaptive.items()},
        )
        return structs.replace(
            plan,
            sampler=SecretPoisson(exposure.rate, deriver),
            quorum=0,
            # `combine` runs from the right, so the noise learns the round's clip from `clip`.
            protection=(*plan.protection, noise, clip),
            stopping=(*plan.stopping, noise),
        )


def _require_independent_clients(plan: Plan) -> None:
    """The accounting needs one client's presence to change nothing about who else counts."""
    if plan.sampler is not None and not getattr(plan.sampler, "independent", False):
        raise refuse(
            "CentralDP",
            f"the sampler {type(plan.sampler).__name__}",
            "it earns no amplification, and one client could displace others from the cohort. "
            "Leave out sampler=, and CentralDP samples by Poisson",
        )
    if plan.real_time or plan.strategy.pacing is not None:
        raise refuse(
            "CentralDP",
            "over-selection, a deadline or other pacing",
            "one client's speed could push another's update out of the sum. Use client_timeout",
        )
    if plan.cohort_varies:
        raise refuse(
            "CentralDP",
            "a schedule for the cohort",
            "the noise and the divisor are fixed for one sampling rate. Keep the cohort constant",
        )


class SecretPoisson(Struct, frozen=True):
    """Sampling amplifies privacy only if no one can tell who was drawn."""

    rate: float
    deriver: KeyDeriver

    def sample(self, draw: SampleRequest) -> list[ClientId]:
        if self.rate == 1:
            return list(draw.clients)
        stream = Keystream(self.deriver.key("cohort", draw.round, *salt_of(draw.store)))
        return [draw.clients[i] for i in coin_flips(stream, len(draw.clients), self.rate)]


@identifier("CentralNoise")
class CentralNoise(Stage, frozen=True, kw_only=True):
    """Charges the budget and noises the sum. It has no client half, so its key stays here.

    With a key, a round that is run again draws the same cohort, which the accountant does not
    allow for. So it may only repeat what it released before, and is skipped if it would not.
    """

    budget: Budget
    divisor: int
    deriver: KeyDeriver

    def settings(self) -> dict[str, Any]:
        return self.budget.settings() | {"divisor": self.divisor}

    def stopping(self, round: int, store: EventStore) -> str | None:
        paid = Repeats(self.deriver).earlier(round + 1, store)
        return None if paid else self.budget.stopping(round, store)

    def combine(self, total: Total, server: ServerContext) -> Total:
        multiplier = self.budget.multiplier(server.store) / self.budget.exposure.sensitivity
        deviation, vote_deviation = (multiplier * total.extras[REACH]).tolist()
        exact = total.delta | {VOTE: total.extras[VOTE]}
        context = (server.round, deviation, vote_deviation, *salt_of(server.store))
        key = self.deriver.key_for(exact, "noise", *context)
        repeats = Repeats(self.deriver)
        release = repeats.mark(key.hex())
        repeat = repeats.of(server, release) is not None
        self.budget.charge(server, repeat=repeat, **repeats.marks(server, release))
        stream = Keystream(key)
        delta = {n: with_noise(total.delta[n], deviation, stream) for n in server.layout.averaged()}
        vote = with_noise(total.extras[VOTE], vote_deviation, stream)
        if deviation:
            server.log("signal_to_noise", _signal_to_noise(delta, deviation))
        return Total(delta=delta, weight=self.divisor, clients=total.clients, extras={VOTE: vote})


def _signal_to_noise(noised: Weights, deviation: float) -> float:
    """The sum's norm over the noise's, estimated from the noised sum alone so as to be private."""
    values = sum(as_real(tensor).numel() for tensor in noised.values())
    return math.sqrt(max((norm_of(noised) / deviation) ** 2 / max(values, 1) - 1, 0))
