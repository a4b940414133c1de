"""Rules that a minority of clients cannot steer, whatever they send.

Each client counts once: a faulty one could claim any number of examples. The rules need all of a
round's updates at once, so their memory grows with the cohort.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from msgspec import Struct
from torch import Tensor

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput, RoundAborted
from fedcore.formats import identifier
from fedcore.ports.stage import ServerContext, Stage, Update
from fedcore.settings.checks import number, whole_number
from fedcore.strategies.strategy import Strategy
from fedcore.weights import Weights, as_real

_BLOCK = 1 << 20
"""Values worked on at once, so that no rule makes a second copy of the updates."""


@identifier("Median")
class Median(Strategy):
    """The median of each coordinate, which a minority cannot steer (Yin et al., 2018)."""

    def __init__(self, *, server_lr: float = 1.0) -> None:
        super().__init__(aggregator=TrimmedMeanAggregator(0.5), server_lr=server_lr)


@identifier("TrimmedMean")
class TrimmedMean(Strategy):
    """Each coordinate's mean without its highest and its lowest values (Yin et al., 2018).

    It cuts `fraction` of the updates from each end, rounded down, but at least one if there are
    three or more.
    """

    def __init__(self, fraction: float = 0.2, *, server_lr: float = 1.0) -> None:
        fraction = number("fraction", fraction, above=0, below=0.5)
        super().__init__(aggregator=TrimmedMeanAggregator(fraction), server_lr=server_lr)


@identifier("MultiKrum")
class MultiKrum(Strategy):
    """The mean of the updates that lie closest to their neighbours (Blanchard et al., 2017).

    Each of a round's `n` updates is scored by its squared distances to its `n - faulty - 2` nearest
    others, and at least `faulty` of them. It needs three clients, and more than twice `faulty`: a
    smaller federation is refused, a smaller cohort is warned of before the first round, and a
    smaller round keeps the old model.

    Args:
        faulty: How many clients of a round may be faulty. The default is `(n - 3) // 2`, the most
            that the paper's guarantee covers, and at least 1.
        keep: How many of the best updates to average. The default is `n - faulty`.
        server_lr: The factor on the step.
    """

    def __init__(
        self, faulty: int | None = None, *, keep: int | None = None, server_lr: float = 1.0
    ) -> None:
        rule = KrumAggregator(
            faulty=None if faulty is None else whole_number("faulty", faulty, at_least=0),
            keep=None if keep is None else whole_number("keep", keep, at_least=1),
        )
        super().__init__(KrumQuorum(clients=rule.needs), aggregator=rule, server_lr=server_lr)


@identifier("Krum")
class Krum(MultiKrum):
    """The one update that lies closest to its neighbours: `MultiKrum` with `keep=1`.

    Where the clients' data differ much, it learns from the most typical ones alone.
    """

    def __init__(self, faulty: int | None = None, *, server_lr: float = 1.0) -> None:
        super().__init__(faulty, keep=1, server_lr=server_lr)


@identifier("Trimming")
class TrimmedMeanAggregator(Struct, frozen=True):
    """Cutting half from each end leaves the middle one or two: the median."""

    fraction: float

    def aggregate(self, updates: Sequence[Update], server: ServerContext) -> Weights:
        count = len(updates)
        cut = min(max(int(self.fraction * count + 1e-9), 1), (count - 1) // 2)
        delta = _zeros(server)
        for block, result in _blocks(updates, delta):
            block.numpy().sort(axis=1)  # Several times faster than torch on short rows.
            result.copy_(block[:, cut : count - cut].mean(1, dtype=torch.float64))
        return delta


@identifier("Closest")
class KrumAggregator(Struct, frozen=True, kw_only=True):
    faulty: int | None
    keep: int | None

    @property
    def needs(self) -> int:
        """The fewest updates in which the sound ones are a majority, with one to compare to."""
        return max(2 * (self.faulty or 0) + 1, 3)

    def aggregate(self, updates: Sequence[Update], server: ServerContext) -> Weights:
        count = len(updates)
        if count < self.needs:
            raise RoundAborted(
                f"Krum needs {self.needs} updates, and this round had {count}. "
                "Raise cohort, or lower faulty."
            )
        faulty = max((count - 3) // 2, 1) if self.faulty is None else self.faulty
        # With fewer neighbours than `faulty`, colluding clients could be each other's only ones.
        neighbours = max(count - faulty - 2, faulty)
        delta = _zeros(server)
        scores = _squared_distances(updates, delta).sort().values[:, :neighbours].sum(1)
        best = scores.argsort(stable=True)[: self.keep or count - faulty].sort().values
        for block, result in _blocks([updates[place] for place in best.tolist()], delta):
            result.copy_(block.mean(1, dtype=torch.float64))
        return delta


@identifier("KrumQuorum")
class KrumQuorum(Stage, frozen=True, kw_only=True):
    """Refuses a federation that could never fill a round."""

    clients: int

    def start(self, server: ServerContext) -> None:
        self.check_clients(range(server.population), server.population)

    def check_clients(self, clients: Sequence[ClientId], cohort: int) -> None:
        if cohort < self.clients:
            raise InvalidInput(
                f"Krum needs at least {self.clients} clients, so that most of them are sound, and "
                f"there are {cohort}. Add clients, lower faulty, or use Median."
            )


def _squared_distances(updates: Sequence[Update], like: Weights) -> Tensor:
    """From each update to each other one; an update is infinitely far from itself."""
    products = torch.zeros(len(updates), len(updates), dtype=torch.float64)
    for block, _ in _blocks(updates, like):
        wide = block.double()
        products.addmm_(wide.T, wide)
    products = (products + products.T) / 2  # So that a pair ties exactly, and the first wins.
    norms = products.diagonal()
    distances = norms[:, None] + norms - 2 * products
    return distances.nan_to_num_(math.inf, math.inf, math.inf).fill_diagonal_(math.inf)


def _zeros(server: ServerContext) -> Weights:
    return {name: spec.zeros() for name, spec in server.layout.deltas().items()}


def _blocks(updates: Sequence[Update], result: Weights) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of coordinates, as a matrix with a column for each update and as a view of `result`."""
    length = max(_BLOCK // len(updates), 1)
    for name, tensor in result.items():
        columns = [_flat(update.delta[name]).split(length) for update in updates]
        for part, *values in zip(_flat(tensor).split(length), *columns, strict=True):
            yield torch.stack(values, dim=1), part


def _flat(tensor: Tensor) -> Tensor:
    return as_real(tensor).reshape(-1)
