"""Personalization: some layers are trained and kept by each client, and never sent."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.formats import identifier
from fedcore.ports.stage import Capability, ClientContext, ServerContext, Stage
from fedcore.settings.checks import whole_number
from fedcore.strategies.strategy import Strategy
from fedcore.weights.modules import matches, named_tensors, unwrap
from fedcore.weights.torch_private import BATCH_NORMS


@identifier("KeepLocal")
class KeepLocal(Strategy):
    """Gives each client its own copy of some layers, which it trains and never sends.

    The copies are saved with the clients' states. Test such a model on the clients, with
    `ClientData(test=...)`, and get one with `result.client_model(name)`. The central test and
    `result.model` have only the starting values of the local layers.

    Args:
        layers: Names of layers or tensors, which may hold wildcards: `["head", "blocks.*.norm"]`.
            Tied tensors must be named together.
        server_lr: The factor on the step.
    """

    def __init__(self, layers: str | Iterable[str], *, server_lr: float = 1.0) -> None:
        names = tuple(layers) if isinstance(layers, Iterable) else ()
        if not names or not all(isinstance(name, str) for name in names):
            raise InvalidInput(f'layers must be names, such as ["head", "*.norm"], not {layers!r}.')
        stage = NamedLayers(patterns=(layers,) if isinstance(layers, str) else names)
        super().__init__(stage, server_lr=server_lr)


@identifier("FedBN")
class FedBN(Strategy):
    """`KeepLocal` for every BatchNorm layer, for clients whose inputs differ (Li et al., 2021)."""

    def __init__(self, *, server_lr: float = 1.0) -> None:
        super().__init__(BatchNorms(), server_lr=server_lr)


@identifier("FedPer")
class FedPer(Strategy):
    """`KeepLocal` for the model's last `layers` trainable layers (Arivazhagan et al., 2019).

    Layers count in the order in which the model defines them.
    """

    def __init__(self, layers: int = 1, *, server_lr: float = 1.0) -> None:
        stage = LastLayers(count=whole_number("layers", layers, at_least=1))
        super().__init__(stage, server_lr=server_lr)


class Personal(Stage, frozen=True, kw_only=True):
    """Gives a client its own values of the tensors that a subclass's `stays_local` picks."""

    capabilities = Capability.WRAPS_TRAINING | Capability.WRAPS_TESTING

    @contextmanager
    def testing(self, visit: ClientContext) -> Iterator[None]:
        for name, own in visit.state.items():
            visit.tensors[name].detach().copy_(own)
        yield

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        local = sorted(self.local_tensors(visit.layout.having("local"), visit.model))
        with self.testing(visit):
            yield
        trained = dict(named_tensors(visit.model))
        for name in local:
            # Nothing else would catch it, and it would spoil all of this client's later turns.
            if not trained[name].isfinite().all():
                raise InvalidUpdate(f"local tensor {name!r} has non-finite values (NaN or Inf)")
            visit.state[name] = trained[name].detach().to("cpu", copy=True)


@identifier("NamedLayers")
class NamedLayers(Personal, frozen=True, kw_only=True):
    patterns: tuple[str, ...]

    def stays_local(self, name: str, model: nn.Module) -> bool:
        return any(matches(name, pattern) for pattern in self.patterns)

    def start(self, server: ServerContext) -> None:
        layout = server.layout
        for pattern in self.patterns:
            for alias, name in layout.aliases.items():
                if matches(alias, pattern) and layout.tensors[name].role != "local":
                    raise InvalidInput(
                        f"{alias!r} is tied to {name!r}, so it cannot stay local alone. "
                        "Name both, or untie them."
                    )
            if not any(matches(name, pattern) for name in (*layout.tensors, *layout.aliases)):
                layers = list(dict.fromkeys(_layer(name) or name for name in layout.tensors))
                shown = layers if len(layers) <= 12 else [*layers[:6], "...", *layers[-6:]]
                raise InvalidInput(
                    f"No trainable layer is named {pattern!r}. Choose from: {', '.join(shown)}."
                )


@identifier("BatchNorms")
class BatchNorms(Personal, frozen=True, kw_only=True):
    def stays_local(self, name: str, model: nn.Module) -> bool:
        module = unwrap(model)
        for part in name.split(".")[:-1]:
            module = unwrap(module.get_submodule(part))
        return isinstance(module, BATCH_NORMS)

    def start(self, server: ServerContext) -> None:
        if not server.layout.having("local"):
            raise InvalidInput(
                "FedBN keeps BatchNorm layers local, and the model has none. "
                "To keep other layers local, name them in KeepLocal."
            )


@identifier("LastLayers")
class LastLayers(Personal, frozen=True, kw_only=True):
    """Layers count in the order in which the model defines them."""

    count: int

    def stays_local(self, name: str, model: nn.Module) -> bool:
        return bool(self.local_tensors([name], model))

    def local_tensors(self, names: Iterable[str], model: nn.Module) -> set[str]:
        owners: dict[int, str] = {}  # A tied parameter belongs to the first layer that has it.
        for other, tensor in named_tensors(model):
            if tensor.requires_grad:
                owners.setdefault(id(tensor), _layer(other))
        last = set(list(dict.fromkeys(owners.values()))[-self.count :])
        return {name for name in names if _layer(name) in last}


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
