"""What a run gives in the end."""

from numbers import Integral
from typing import Any, Literal

import torch
from msgspec import Struct
from torch import nn

from fedcore.clients import ClientId
from fedcore.engine.run_config import Criterion
from fedcore.errors import InvalidInput
from fedcore.events import ModelTested, RunStarted, WarningRaised
from fedcore.formats import identifier_of
from fedcore.metrics import Metrics
from fedcore.ports.model import as_given
from fedcore.ports.stage import OWN_MODEL
from fedcore.stores import Store
from fedcore.strategies.ditto import OwnModel
from fedcore.weights import Layout, Weights, weights_sha256
from fedcore.weights.modules import named_tensors
from fedcore.work import dynamic
from fedcore.work.copying import copy_of

_USUAL: list[Criterion] = [
    (name, direction, split)  # type: ignore[misc]
    for split in ("test", "val")
    for name, direction in (("accuracy", "highest"), ("loss", "lowest"))
]


class RunResult(Struct, frozen=True, kw_only=True, eq=False):
    """What a run ends with: the trained model, its metrics, its warnings and its log."""

    model: Any
    """A copy of the model with the final weights, in the form that you gave: a module, an estimator
    or arrays. Its local layers, if it has any, are untrained: see `client_model`."""
    weights: Weights
    """The model's `state_dict` on the CPU. It loads strictly, unless the model has frozen
    parameters or local layers, which it leaves out."""
    rounds: int
    """How many rounds are completed, those of earlier starts included."""
    reason: str
    """`"completed"`, `"stopped"`, or the words of the rule that ended the run."""
    store: Store
    """The run's log and checkpoints."""
    warnings: tuple[WarningRaised, ...] = ()
    """One event for each cause, those of earlier starts included."""
    stored: Weights | None = None
    """`weights` as the run stores them, with each tied tensor once."""
    best_by: Criterion | None = None
    """The metric, direction and split of the run's `KeepBest`."""
    module: nn.Module | None = None
    """The `nn.Module` in which the engine holds an estimator or arrays. None for a module."""

    @property
    def metrics(self) -> Metrics:
        """The last round's `metrics[split][name]`, with those of the final model's test."""
        return self.store.final_metrics()

    @property
    def baseline(self) -> Metrics:
        """The starting model's metrics in a run with `baseline=True`, and otherwise empty."""
        return next((each.metrics for each in self.store.events(ModelTested, round=0)), {})

    @property
    def weights_sha256(self) -> str:
        """A digest of `stored`. Two runs have the same one if their weights have the same bytes."""
        return weights_sha256(self.stored or self.weights)

    @property
    def best_round(self) -> int:
        """The best round by the run's `KeepBest`, or else by accuracy, or else by loss."""
        for criterion in [self.best_by] if self.best_by else _USUAL:
            if (round := self.store.find_round(*criterion)) is not None:
                return round
        raise InvalidInput(
            "No round has a metric that says which is best. Test the run, and name the metric in "
            "checkpointing=KeepBest(name, direction)."
        )

    def model_at(self, round: int | Literal["best"]) -> Any:
        """A copy of the model with the weights of a round, or of `best_round` for `"best"`.

        Raises:
            InvalidInput: That round's weights were not kept.
        """
        number = self.best_round if round == "best" else round
        if not isinstance(number, Integral):
            raise InvalidInput(f'Name a round by its number or as "best", not as {round!r}.')
        if (weights := self.store.kept_weights(number)) is None:
            raise InvalidInput(
                f"Round {number} is not kept, as {self.store.checkpoints()[-20:]} are. "
                "Keep others with checkpointing=, such as KeepBest(...), or rebuild this one with "
                f"federation.fork(at={number}, rounds={number}).run().model."
            )
        return as_given(dynamic.with_weights(self._module(), weights, self._layout()))

    def client_model(self, client: ClientId) -> Any:
        """A copy of the final model with a client's local layers, or its own model under Ditto."""
        model, local = copy_of(self._module()), self._layout().having("local")
        live = dict(named_tensors(model))
        started = self.store.last(RunStarted)
        ditto = started is not None and identifier_of(OwnModel) in started.strategy.values()
        parts = self.store.state_parts(client, readable=bool(local) or ditto)
        for part in (part for owner, part in parts.items() if owner != "user"):
            own = {name: part[name] for name in local.keys() & part.keys()}
            for name, tensor in (own | part.get(OWN_MODEL, {})).items():
                with torch.no_grad():
                    live[name].copy_(tensor)
        return as_given(model)

    def __repr__(self) -> str:
        codes = list(dict.fromkeys(each.code for each in self.warnings))
        metrics = {
            split: {name: float(f"{value:.4g}") for name, value in values.items()}
            for split, values in self.metrics.items()
        }
        facts = f"rounds={self.rounds}, reason={self.reason!r}, metrics={metrics}"
        return f"RunResult({facts}, warnings={codes})" if codes else f"RunResult({facts})"

    def _module(self) -> nn.Module:
        return self.model if self.module is None else self.module

    def _layout(self) -> Layout:
        if (started := self.store.last(RunStarted)) is None:
            raise InvalidInput("Only rank 0 has the run's log. Ask its result.")
        return started.layout
