"""An exponential moving average of the global model."""

from fedcore.formats import identifier
from fedcore.ports.stage import ServerContext, Stage
from fedcore.settings.checks import number
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Weights


@identifier("EMA")
class EMA(Strategy):
    """Tests, checkpoints and returns a moving average of the rounds' weights.

    Each round's weights count `decay` times as much as the next round's, and the untrained starting
    weights not at all. Clients still train from the newest weights.
    """

    def __init__(self, decay: float = 0.9, *, server_lr: float = 1.0) -> None:
        stage = MovingAverage(decay=number("decay", decay, at_least=0, below=1))
        super().__init__(stage, server_lr=server_lr)


@identifier("MovingAverage")
class MovingAverage(Stage, frozen=True, kw_only=True):
    decay: float

    def publish(self, weights: Weights, server: ServerContext) -> Weights:
        state = server.state
        state["mass"] = self.decay * state.get("mass", 0.0) + 1
        old = weights | state.get("average", {})
        # New tensors, since the last ones may still be under test; wide ones, since a small
        # share of a change would be lost in 16 bits.
        average = state["average"] = {
            name: old[name]
            .to(spec.torch_dtype)
            .lerp(weights[name].to(spec.torch_dtype), 1 / state["mass"])
            for name, spec in server.layout.deltas().items()
        }
        return weights | {name: tensor.to(weights[name].dtype) for name, tensor in average.items()}
