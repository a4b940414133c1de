"""Checks that the mechanisms share, made when a federation is built."""

from importlib.util import find_spec

from fedcore.errors import MissingExtra, UnsoundMix
from fedcore.ports.plan import Plan
from fedcore.ports.stage import Capability, capabilities_of


def require(feature: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise MissingExtra.of(feature, "privacy")


def refuse(feature: str, other: object, reason: str) -> UnsoundMix:
    name = other if isinstance(other, str) else type(other).__name__
    return UnsoundMix(f"{feature} cannot be combined with {name}: {reason}.")


def require_plain_sum(feature: str, plan: Plan) -> None:
    """The mechanism protects one round's sum, so the server may use nothing finer."""
    strategy = plan.strategy
    if strategy.aggregator is not None:
        raise refuse(
            feature,
            strategy.aggregator,
            "a robust rule looks at each update, and only their sum is protected. "
            "Use a strategy that averages, or LocalDP",
        )
    for stage in strategy.stages:
        if Capability.RECEIVES in capabilities_of(stage):
            raise refuse(
                feature,
                stage,
                "as in FedBuff and FedDyn, the server would rescale single updates, and only "
                "their sum is protected. Use a plain mean in synchronous rounds, or LocalDP",
            )
