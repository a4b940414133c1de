"""Ditto: a personal model beside the global one."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedcore.formats import identifier
from fedcore.ports.stage import OWN_MODEL, Capability, ClientContext, Stage, Update
from fedcore.settings.checks import number
from fedcore.strategies.steps import adding_to_gradients
from fedcore.strategies.strategy import Strategy
from fedcore.weights.modules import named_tensors
from fedcore.work.notices import notice


@identifier("Ditto")
class Ditto(Strategy):
    """Gives each client a whole model of its own, near the global one (Li et al., 2021).

    A client trains twice in a turn: the global model as usual, and then its own, with
    `lam * (own - global)` added to each gradient. `lam=0` is training alone. The own model starts
    from the global weights at the client's first turn, is never sent, and has its own
    `Context.state`. No other stage acts on its training, and privacy adds no noise to it.

    Clients test their own models, and `result.client_model(name)` gives one. The central test and
    `result.model` have the global one.
    """

    def __init__(self, lam: float = 0.1, *, server_lr: float = 1.0) -> None:
        super().__init__(OwnModel(lam=number("lam", lam, at_least=0)), server_lr=server_lr)


@identifier("OwnModel")
class OwnModel(Stage, frozen=True, kw_only=True):
    capabilities = Capability.WRAPS_TESTING | Capability.SENDS

    lam: float

    @contextmanager
    def testing(self, visit: ClientContext) -> Iterator[None]:
        for name, own in visit.state.get(OWN_MODEL, {}).items():
            visit.tensors[name].detach().copy_(own)
        yield

    def send(self, update: Update, visit: ClientContext) -> Update:
        if update.examples:
            visit.retrain(self._own_turn, visit.state.setdefault("trainer", {}))
        return update

    @contextmanager
    def _own_turn(self, visit: ClientContext) -> Iterator[None]:
        start = visit.weights
        pull = adding_to_gradients("Ditto", visit, lambda name, v: self.lam * (v - start[name]))
        with self.testing(visit), pull:
            yield
        live = dict(named_tensors(visit.model))
        fitting = (name for name, tensor in start.items() if live[name].shape == tensor.shape)
        own = {name: live[name].detach().to("cpu", copy=True) for name in fitting}
        if all(tensor.isfinite().all() for tensor in own.values()):
            visit.state[OWN_MODEL] = own
        else:  # Failing the turn would cost a sound update, and tell of data that has no noise.
            fix = "Lower Ditto's lam or the learning rate."
            notice("own-model-not-finite", f"A client's own model diverged, and is not kept. {fix}")
