"""Each client's loss in one step of a group, on its own rows alone."""

from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.nn import functional

from fedcore.training.batches import IGNORED
from fedcore.training.dense import is_cross_entropy
from fedcore.training.groups.steps import GroupStep
from fedcore.training.scoring import Criterion


def losses_of(loss: Criterion, step: GroupStep, outputs: Any, targets: Tensor) -> Tensor:
    """The tensors have the clients along their first axis."""
    if is_cross_entropy(loss) and (outputs.ndim, targets.ndim) == (3, 2):
        # `vmap` has this only as a chain of calls in Python.
        classes = targets.masked_fill(step.filling(), IGNORED) if step.padded else targets
        rows = functional.cross_entropy(outputs.flatten(0, 1), classes.flatten(), reduction="none")
        return rows.view(classes.shape).sum(1).div_(classes.ne(IGNORED).sum(1, dtype=rows.dtype))
    if not step.padded:
        return torch.as_tensor(vmap(loss)(outputs, targets))
    each = zip(outputs.unbind(), targets.unbind(), step.counts, strict=True)
    return torch.stack([loss(own[:count], wanted[:count]) for own, wanted, count in each])
