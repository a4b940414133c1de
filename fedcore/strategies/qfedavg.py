"""q-FedAvg: more weight for the clients whose loss is high."""

import torch
from msgspec import structs

from fedcore.errors import InvalidInput, InvalidTask
from fedcore.formats import identifier
from fedcore.metrics import as_number
from fedcore.ports import stage
from fedcore.ports.stage import ClientContext, ReceiveContext, ServerContext, Stage, Total, Update
from fedcore.settings.checks import number
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Layout, Specs, TensorSpec, Weights

_SUMS = "qfedavg/sums"


@identifier("QFedAvg")
class QFedAvg(Strategy):
    """Favours the clients that the model serves worst (Algorithm 2 of Li et al., 2020).

    With `F` a client's loss and `d` its delta, the server steps by

    ```text
    sum(F**q * d) / sum(F**q + q * F**(q - 1) * |d|**2 / lr)
    ```

    The steps shrink quickly as `q` or the number of local steps grows, so raise `server_lr` with
    them. It works with no privacy mechanism and no robust rule.

    Args:
        q: How strongly to favour them. Clients count equally, so 0 is the unweighted mean.
        lr: The clients' learning rate.
        loss: "trainer" takes the loss that the trainer returns. "tester" takes that of the round's
            starting weights, as the paper does, with one more pass of the tester over the training
            data. The loss must not be negative.
        server_lr: The factor on the step.
    """

    def __init__(self, q: float, lr: float, *, loss: str = "trainer", server_lr: float = 1) -> None:
        if loss not in ("trainer", "tester"):
            raise InvalidInput(f'loss must be "trainer" or "tester", not {loss!r}.')
        q, lr = number("q", q, at_least=0), number("lr", lr, above=0)
        super().__init__(LossWeights(q=q, lr=lr, loss=loss), server_lr=server_lr)


@identifier("LossWeights")
class LossWeights(Stage, frozen=True, kw_only=True):
    capabilities = stage.Capability.SENDS | stage.Capability.RECEIVES | stage.Capability.ADDS_EXTRAS

    q: float
    lr: float
    loss: str

    def extras(self, layout: Layout) -> Specs:
        return {_SUMS: TensorSpec((2,), "float64")}

    def send(self, update: Update, visit: ClientContext) -> Update:
        sums = torch.zeros(2, dtype=torch.float64)
        if update.examples:
            result = visit.evaluate() if self.loss == "tester" else visit.result
            given = result and (result.metrics.get("loss") if result.loss is None else result.loss)
            if (loss := as_number(given)) is None or loss < 0:
                raise InvalidTask(f"QFedAvg needs the {self.loss} to return a loss of 0 or more.")
            learnt = visit.layout.having("parameter")
            squares = sum(float(update.delta[name].norm()) ** 2 for name in learnt)
            sums += (loss := max(loss, 1e-10)) ** self.q
            sums[1] *= 1 + self.q * squares / (loss * self.lr)
        return structs.replace(update, extras=update.extras | {_SUMS: sums})

    def receive(self, update: Update, receipt: ReceiveContext) -> Update:
        return structs.replace(update, weight=float(update.extras[_SUMS][0]))

    def step(self, delta: Weights, total: Total, server: ServerContext) -> Weights:
        share = float(total.weight / total.extras[_SUMS][1])
        return delta | {name: delta[name] * share for name in server.layout.having("parameter")}
