"""The user's trainer and tester, as the engine calls them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import nn

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.metrics import Split
from fedcore.results import TestResult, TrainResult
from fedcore.weights import Layout, Weights


class Task(Protocol):
    """A trainer and a tester, behind the methods that the engine calls.

    A task may also declare these attributes:

    - `pure = True`: its calls have no side effects, so rounds overlap unless told not to.
    - `uses_optimizers = False`: it makes no `torch.optim` optimizer, so workers start sooner.
    - `grouping`: a [`GroupTrainer`][fedcore.ports.groups.GroupTrainer].
    """

    @property
    def framework(self) -> str:
        """The model's library: "pytorch", or the name of a `fedcore.frameworks` entry point."""

    @property
    def tests(self) -> bool:
        """Whether there is a tester."""

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidTask` unless the functions can be called with this model and config."""

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        """Train `model` in place on `data.train`, for one turn."""

    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        """Test `model` on one split of `data`, which is "val" or "test"."""


@runtime_checkable
class ChecksSettings(Protocol):
    """A task with settings that a run may leave without effect."""

    def unused_settings(
        self, data: Sequence[ClientData], config: Mapping[str, Any], *, tested: bool
    ) -> Iterable[tuple[str, str]]:
        """Give each one's name and the reason, for the warning "setting-unused".

        The warning reads "NAME has no effect, since REASON, or leave it out", so the reason ends
        with a fix.

        Args:
            data: The clients' data and the central test's. It is empty for sites and lazy clients.
            config: The first round's `config`.
            tested: Whether the run has anything to test on.
        """


class BlockTask(Protocol):
    """A task that can train several clients in one computation. Its clients have no state."""

    @property
    def together(self) -> int:
        """How many clients a block should have."""

    def train_together(
        self,
        model: nn.Module,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
    ) -> Sequence[tuple[TrainResult, Weights] | None]:
        """Each client's result and trained parameters by name, or None to have it trained alone.

        The model has the global weights, and is not to be changed.
        """


def together_of(task: Task) -> int:
    """Give a `BlockTask`'s `together`, or 1 for any other task."""
    return int(getattr(task, "together", 1))


class Framework(Protocol):
    """What a model library needs beyond plain PyTorch. A module can implement it."""

    def calling(self, model: nn.Module, context: Context) -> AbstractContextManager[None]:
        """Give a context manager for each call of the trainer or tester, where that runs."""

    def assets(self, model: nn.Module, layout: Layout) -> Mapping[str, bytes]:
        """Small files to keep with a new run, from which `export` can rebuild the model."""

    def export(
        self, weights: Weights, assets: Mapping[str, bytes], destination: Path
    ) -> Collection[str] | None:
        """Write a file or a folder that the library loads without fedcore.

        It may return the names of the `weights` that it wrote. Otherwise, any dynamic state among
        them is taken to be missing from the export.
        """
