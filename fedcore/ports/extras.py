"""Extras whose size changes from round to round."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from fedcore.ports.stage import Stage
from fedcore.weights import Layout, Specs, TensorSpec, Weights


@runtime_checkable
class SizesExtras(Protocol):
    """A stage whose extras depend on what it announces.

    `Stage.extras` is then their upper limit, by which a transport bounds an upload.
    """

    def extras_for(self, announced: Weights) -> Specs:
        """Declare the extras of a round in which the stage announced these tensors."""


def extras_in_round(
    stages: Sequence[Stage],
    layout: Layout,
    announced: Mapping[int, Weights],
    *,
    but: Stage | None = None,
) -> Specs:
    """Gather one round's extras of all stages but one. `announced` is keyed by a stage's index."""
    found: dict[str, TensorSpec] = {}
    for place, stage in enumerate(stages):
        if stage is but:
            continue
        if place in announced and isinstance(stage, SizesExtras):
            found |= stage.extras_for(announced[place])
        else:
            found |= stage.extras(layout)
    return found
