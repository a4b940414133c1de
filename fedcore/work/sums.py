"""Summing updates. Floating-point addition is not associative, so the order is part of the result.

A block's updates are added in cohort order, after those of any groups, and then the blocks' totals
are, from the left.
"""

from collections.abc import Container, Iterable

import torch
from msgspec import structs

from fedcore.clients import ClientId
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.jobs import Outcome, Result
from fedcore.ports.stage import Total, Update, masking_stage
from fedcore.weights import Weights
from fedcore.weights.mapped import in_pieces
from fedcore.work.validation import checked_squares

_PIECE = 1 << 17
"""Numbers of which three sets fit in a cache, and yet outweigh the cost of a call."""


class Sum:
    """A running, weighted total of updates. It copies what it keeps, so its inputs may be
    reused.
    """

    def __init__(self, into: Weights | None = None) -> None:
        """`into` is memory for the summed delta, such as memory shared with another process."""
        self._into = into
        self._delta: Weights = {}
        self._counters: Weights = {}
        self._extras: Weights = {}
        self._weight = 0.0
        self._clients: list[ClientId] = []

    @property
    def empty(self) -> bool:
        """Whether nothing has been added."""
        return not self._clients

    def add(self, part: Update | Total, *, own: Weights | None = None) -> None:
        """Add an update times its weight, or another total.

        For the first total, `own` may be its delta. The sum then goes on in that memory, without a
        copy.
        """
        scale = part.weight if isinstance(part, Update) else 1
        if own is not None:
            self._delta = own
        else:
            for name, tensor in part.delta.items():
                if name in self._delta:
                    for total, piece in in_pieces(self._delta[name], tensor):
                        total.add_(piece, alpha=scale)
                else:
                    out = self._into[name] if self._into and tensor.is_cpu else None
                    self._delta[name] = torch.mul(tensor, scale, out=out)
        self._add_the_rest(part)

    def add_trained(self, update: Update, start: Weights, watched: Container[str] = ()) -> bool:
        """Add an update that still has `trained` weights, and reset those to `start`.

        Each piece is subtracted, added and reset while it is in the cache, with the same bits as
        `add` gives. The first update has no sum to spoil, so it is checked on the way and may raise
        `InvalidUpdate`. A later one must already be known to be sound.

        Returns:
            Whether any of the tensors that `watched` names had changed.
        """
        first, changed = not self._delta, False
        totals = self._delta or {
            name: self._into[name] if self._into else torch.empty_like(trained)
            for name, trained in update.trained.items()
        }
        for name, trained in update.trained.items():
            whole, squares = (totals[name], trained, start[name]), 0.0
            for total, new, old in zip(*(t.view(-1).split(_PIECE) for t in whole), strict=True):
                new.sub_(old)
                if first or not changed:
                    squares = checked_squares(name, new, squares)
                    changed = changed or (name in watched and squares > 0)
                if first:
                    torch.mul(new, update.weight, out=total)
                else:
                    total.add_(new, alpha=update.weight)
                new.copy_(old)
        self._delta = totals
        self._add_the_rest(update)
        return changed

    def total(self) -> Total | None:
        """Return the total on the CPU, or None if nothing has been added."""
        if not self._clients:
            return None
        into = self._into
        return Total(
            delta={n: into[n].copy_(t) if into else t.cpu() for n, t in self._delta.items()},
            weight=self._weight,
            clients=tuple(self._clients),
            counters={name: tensor.cpu() for name, tensor in self._counters.items()},
            extras={name: tensor.cpu() for name, tensor in self._extras.items()},
        )

    def _add_the_rest(self, part: Update | Total) -> None:
        for name, tensor in part.counters.items():
            held = self._counters.get(name)
            self._counters[name] = (
                tensor.clone() if held is None else held.where(held > tensor, tensor)
            )
        for name, tensor in part.extras.items():
            held = self._extras.get(name)
            self._extras[name] = tensor.clone() if held is None else held.add_(tensor)
        self._weight += part.weight
        self._clients += [part.client] if isinstance(part, Update) else part.clients


class Block:
    """Builds a job's result from its clients' outcomes, in the order in which they are added."""

    def __init__(self, terms: ProtocolConfig, into: Weights | None = None) -> None:
        self._collect = terms.collect or terms.raw_updates
        # Even a weightless sealed update carries masks that must cancel the others'.
        self._keep_weightless = terms.raw_updates or masking_stage(terms.stages) is not None
        self._layout = terms.layout
        self._sum = Sum(into)
        self._outcomes: list[Outcome] = []
        self._updates: list[Update] = []

    def add(self, outcome: Outcome, update: Update | None = None) -> None:
        """Add a client's outcome, and its update as `UpdateValidator.accept` returned it, if it has
        one.
        """
        self._outcomes.append(outcome)
        if update is None or not (update.weight or self._keep_weightless):
            return
        if self._collect:
            kept = {
                part: {n: t.to("cpu", copy=True) for n, t in getattr(update, part).items()}
                for part in ("delta", "trained", "counters", "extras")
            }
            self._updates.append(structs.replace(update, **kept))
            update = structs.replace(update, delta={})
        self._sum.add(update)

    @property
    def empty(self) -> bool:
        """Whether no update has been summed."""
        return self._sum.empty

    def add_total(self, outcomes: Iterable[Outcome], total: Total) -> None:
        """Add several clients' outcomes and the sum of their checked updates. The block may go on
        using that sum's memory.
        """
        self._outcomes += outcomes
        self._sum.add(total, own=total.delta if self.empty else None)

    def add_trained(self, outcome: Outcome, update: Update, start: Weights) -> None:
        """Add an outcome and an update for which `UpdateValidator.can_fuse` holds, by
        `Sum.add_trained`.
        """
        changed = self._sum.add_trained(update, start, self._layout.learnt())
        self._outcomes.append(structs.replace(outcome, unchanged=not changed))

    def result(self) -> Result:
        """Return the job's result: the outcomes, the total, and the single updates if the strategy
        needs them.
        """
        outcomes, updates = tuple(self._outcomes), tuple(self._updates)
        return Result(outcomes=outcomes, total=self._sum.total(), updates=updates)
