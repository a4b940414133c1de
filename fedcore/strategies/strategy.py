"""The class of all strategies, and plain federated averaging."""

from typing import TypeVar

from fedcore.errors import InvalidInput, UnsoundMix
from fedcore.formats import identifier
from fedcore.ports.plan import Aggregator, ArrivalScheduler, CohortScheduler
from fedcore.ports.stage import Capability, Stage, capabilities_of
from fedcore.settings.checks import number

P = TypeVar("P")


@identifier("Strategy")
class Strategy:
    """A federated algorithm, made of stages. All built-in strategies are subclasses.

    `a | b` has the stages of both, in that order, and the product of their server rates. One side
    may be a single stage. It raises `UnsoundMix` for two aggregators, for two pacings, and for an
    aggregator with a stage whose extras it could not protect (`Scaffold`, `FedNova`, `QFedAvg`).

    ```python
    from fedcore.strategies import EMA, FedAdam, FedProx

    strategy = FedProx(0.01) | FedAdam() | EMA()
    ```

    Args:
        *stages: Instances of [`Stage`][fedcore.ports.stage.Stage], which run in this order.
        aggregator: A rule that replaces the weighted mean, such as a median.
        pacing: What decides whose updates make up a round, as in `FedBuff`.
        server_lr: The factor on each round's change of the parameters.
    """

    def __init__(
        self,
        *stages: Stage,
        aggregator: Aggregator | None = None,
        pacing: CohortScheduler | ArrivalScheduler | None = None,
        server_lr: float = 1.0,
    ) -> None:
        for stage in stages:
            if not isinstance(stage, Stage):
                raise InvalidInput(
                    f"{stage!r} is not a stage. Pass instances of Stage's subclasses, "
                    "and combine whole strategies with `a | b`."
                )
        self.stages = stages
        self.aggregator = aggregator
        self.pacing = pacing
        self.server_lr = number("server_lr", server_lr, above=0)

    def __or__(self, other: "Strategy | Stage") -> "Strategy":
        """Both strategies' stages, in order, with the product of their server rates."""
        if isinstance(other, Stage):
            other = Strategy(other)
        if not isinstance(other, Strategy):
            return NotImplemented
        stages = (*self.stages, *other.stages)
        aggregator = _either("aggregator", self.aggregator, other.aggregator)
        for stage in stages:
            if aggregator is not None and Capability.ADDS_EXTRAS in capabilities_of(stage):
                raise UnsoundMix(
                    f"{type(stage).__name__} sends tensors beside the delta, which are summed "
                    f"unchecked, so one faulty client could get around {aggregator!r}. "
                    "Use one or the other; FedProx works with robust rules."
                )
        return Strategy(
            *stages,
            aggregator=aggregator,
            pacing=_either("pacing", self.pacing, other.pacing),
            server_lr=self.server_lr * other.server_lr,
        )

    def __ror__(self, other: Stage) -> "Strategy":
        return Strategy(other) | self if isinstance(other, Stage) else NotImplemented

    def __repr__(self) -> str:
        parts = [repr(part) for part in (*self.stages, self.aggregator, self.pacing) if part]
        return f"{type(self).__name__}({', '.join([*parts, f'server_lr={self.server_lr}'])})"


@identifier("FedAvg")
class FedAvg(Strategy):
    """The mean of the clients' weights, weighted by their examples (McMahan et al., 2017).

    This is the default strategy.
    """

    def __init__(self, *, server_lr: float = 1.0) -> None:
        super().__init__(server_lr=server_lr)


def _either(role: str, first: P | None, second: P | None) -> P | None:
    if first is not None and second is not None:
        raise UnsoundMix(f"A strategy has one {role}. Choose between {first!r} and {second!r}.")
    return second if first is None else first
