"""What the mechanisms of differential privacy share: their settings, and the tensors they touch."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, structs
from torch import nn

from fedcore.errors import InvalidInput
from fedcore.ports.plan import ENDLESS, Plan
from fedcore.ports.stage import Capability, ServerContext, Stage, Total, capabilities_of
from fedcore.privacy.accountant import SMALLEST_DELTA
from fedcore.privacy.budget import Budget, Exposure
from fedcore.privacy.compatibility import refuse, require
from fedcore.privacy.randomness import KeyDeriver
from fedcore.settings.checks import make_plain, number
from fedcore.weights import Weights
from fedcore.weights.modules import named_tensors


class GaussianMechanism(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    delta: float
    """The delta of the guarantee, at least 1e-11. Keep it well below one over the number of
    clients, or for `ExampleDP` of a client's rows."""
    clip: float
    """The largest L2 norm of an update, or for `ExampleDP` of a row's gradient, over all its
    tensors. Tied weights count once."""
    epsilon: float | None = None
    """The budget of the whole run. Without `noise_multiplier`, the noise is calibrated so that
    `rounds` spend it."""
    noise_multiplier: float | None = None
    """The noise's standard deviation, divided by `clip`. Without `epsilon`, the loss is reported
    and has no limit; with it, the run goes on until the budget ends. 0 only clips, and epsilon is
    then infinite."""
    client_metrics: bool = False
    """Lets clients report their metrics, progress and example counts, which no noise protects."""
    key: bytes | str | None = None
    """A secret, such as `secrets.token_hex(32)`, from which noise and sampling are derived, so that
    the same run gives the same bytes. Whoever has it can test guesses about the data. It is never
    logged or sent to a site, so for `LocalDP` and `ExampleDP` it works only in simulation. Use a
    new key for each run whose model you release, since runs with one key draw the same cohorts.

    The noise also depends on the values that it hides, so two different sums never get the same
    noise. After a crash, the abandoned round is repeated exactly and at no further cost. Under
    `CentralDP`, a round whose sum has changed by then is skipped instead, and that it was skipped
    is outside the guarantee. Under the other two, change neither the data nor the trainer before
    you resume.
    """

    def __post_init__(self) -> None:
        make_plain(self)
        number("delta", self.delta, at_least=SMALLEST_DELTA, below=1)
        number("clip", self.clip, above=0)
        if self.epsilon is not None:
            number("epsilon", self.epsilon, at_least=1e-6, at_most=1e12)
        elif self.noise_multiplier is None:
            raise InvalidInput(
                f"{type(self).__name__} needs epsilon, to calibrate the noise to a budget, "
                "or noise_multiplier, to report the epsilon of that noise."
            )
        if self.noise_multiplier is not None:
            number("noise_multiplier", self.noise_multiplier, at_least=0, at_most=1e12)
        if not isinstance(self.client_metrics, bool):
            raise InvalidInput(f"client_metrics must be a bool, not {self.client_metrics!r}.")
        KeyDeriver(self.key)

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        given = ((name, v) for name, v in structs.asdict(self).items() if v is not None)
        return [(name, "<secret>" if name == "key" else value) for name, value in given]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({shown})"

    def _prepare(self, plan: Plan) -> Plan:
        name = type(self).__name__
        require(name, "dp_accounting", "cryptography")
        noised = Capability.NOISES in capabilities_of(*plan.protection)
        if noised or any(isinstance(stage, ClippingStage) for stage in plan.protection):
            other = "another CentralDP or LocalDP or ExampleDP"
            raise refuse(name, other, "a run has one budget. Keep one of them")
        for stage in plan.strategy.stages:
            if Capability.ADDS_EXTRAS in capabilities_of(stage):
                raise refuse(
                    name,
                    stage,
                    "as in Scaffold and FedNova, clients would send more than their update, "
                    "without clipping or noise. Use FedAvg, FedProx or a server optimizer",
                )
        if plan.rounds == ENDLESS and self.noise_multiplier is None:
            raise refuse(
                name,
                "rounds=None",
                "it spreads epsilon over the rounds. Give their number, or a noise_multiplier too",
            )
        metrics = plan.client_metrics and self.client_metrics
        return structs.replace(plan, client_metrics=metrics, secret=name * (self.key is None))


class ClientLevelMechanism(GaussianMechanism, frozen=True, kw_only=True):
    """A mechanism that hides all of a client's data, by clipping its update."""

    buffers: Literal["shared", "local"] = "shared"
    """With "shared", float buffers are clipped and noised with the parameters, and a `running_var`
    that noise takes below zero is reflected. With "local" they are never sent, and the global model
    keeps their starting values; use `FedBN` for clients to keep their own. Integer buffers are
    never updated. Buffers change much more than parameters and use up the clip, so prefer GroupNorm
    or LayerNorm to BatchNorm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffers not in ("shared", "local"):
            raise InvalidInput(f'buffers must be "shared" or "local", not {self.buffers!r}.')

    def _budget(self, plan: Plan, exposure: Exposure, simulated: Exposure | None = None) -> Budget:
        epsilon, multiplier = self.epsilon, self.noise_multiplier
        return Budget(
            epsilon=None if epsilon is None else float(epsilon),
            delta=float(self.delta),
            noise_multiplier=None if multiplier is None else float(multiplier),
            rounds=plan.rounds,
            exposure=exposure,
            simulated=simulated,
        )


class ClippingStage(Stage, frozen=True, kw_only=True):
    """The base of the two stages that clip a client's update."""

    clip: float
    local_buffers: bool = False

    def stays_local(self, name: str, model: nn.Module) -> bool:
        return bool(self.local_tensors([name], model))

    def local_tensors(self, names: Iterable[str], model: nn.Module) -> set[str]:
        live = dict(named_tensors(model)) if self.local_buffers else {}
        return {name for name in names if live and not isinstance(live[name], nn.Parameter)}

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        # Noise can take a variance below zero, and BatchNorm would then give NaN for ever.
        for name in server.layout.having("buffer"):
            if name.endswith("running_var"):
                old = server.weights[name].to(delta[name])
                delta[name] = delta[name].where(old + delta[name] >= 0, -2 * old - delta[name])
        return delta
