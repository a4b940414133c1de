"""A whole job in one process, as every simulating executor runs it."""

from collections.abc import Callable

import torch
from msgspec import structs
from torch import nn

from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Job, Outcome, Result
from fedcore.ports.stage import Capability, Update, capabilities_of
from fedcore.ports.task import together_of
from fedcore.weights import Weights
from fedcore.work import dynamic
from fedcore.work.client import ClientRunner, Observer
from fedcore.work.failures import failure
from fedcore.work.sums import Block
from fedcore.work.validation import UpdateValidator


class Runner:
    def __init__(
        self,
        setup: WorkerConfig,
        observer: Observer | None = None,
        build: Callable[[], nn.Module] | None = None,
        worker: int = 0,
    ) -> None:
        self.terms = setup.terms
        self._device = torch.device(setup.device)
        self._observer = observer or Observer()
        self._validator = UpdateValidator(setup.terms)
        compares = not self._validator.fusable or together_of(setup.task) > 1
        self._client = ClientRunner(setup, self._observer, build, compares=compares)
        self._worker = worker
        hooked = capabilities_of(*setup.terms.stages) & (
            Capability.WRAPS_TRAINING | Capability.SENDS
        )
        self._batches = (
            together_of(setup.task) > 1
            and not hooked
            and setup.client_timeout is None
            and not dynamic.with_extra_state(self._client.model)
        )

    def perform(self, job: Job, into: Weights | None = None) -> Result:
        """Run the job's clients in order. `into` is memory for their summed delta."""
        broadcast = on_device(job.broadcast, self._device)
        block = Block(self.terms, into)
        together = {}
        # After a crash, clients must be told apart, so they run one by one.
        if self._batches and job.kind == "train" and not any(a.excuse for a in job.assignments):
            self._observer.began(0)
            together = self._client.train_together(job.assignments, broadcast)
        loaded: Weights = {}
        for position, assignment in enumerate(job.assignments):
            self._observer.began(position)
            if assignment.excuse is not None:
                block.add(assignment.excused())
            elif job.kind == "test":
                block.add(self._client.test(assignment, broadcast))
            elif job.kind == "ask":
                block.add(self._client.answer(assignment))
            elif assignment.client in together:
                block.add(*self._checked(*together[assignment.client], broadcast))
            else:
                outcome, update = self._client.train(assignment, broadcast, loaded)
                if update is not None and self._validator.can_fuse(update, broadcast):
                    outcome = structs.replace(outcome, worker=self._worker)
                    block.add_trained(outcome, update, broadcast.weights)
                    loaded = update.trained
                else:
                    block.add(*self._checked(outcome, update, broadcast, fitted=True))
                    loaded = {}
        return block.result()

    def _checked(
        self, outcome: Outcome, update: Update | None, broadcast: Broadcast, *, fitted: bool = False
    ) -> tuple[Outcome, Update | None]:
        if update is not None and not self.terms.raw_updates:
            try:
                update = self._validator.accept(update, broadcast, fitted=fitted)
            except InvalidUpdate as error:
                outcome, update = failure(outcome.client, error), None
        return structs.replace(outcome, worker=self._worker), update


def on_device(broadcast: Broadcast, device: torch.device) -> Broadcast:
    if device.type == "cpu":
        return broadcast

    def moved(tensors: Weights) -> Weights:
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    announced = {place: moved(tensors) for place, tensors in broadcast.announced.items()}
    return structs.replace(broadcast, weights=moved(broadcast.weights), announced=announced)


def require_data(setup: WorkerConfig, executor: str) -> None:
    """For a simulating executor, which cannot work from the clients' names alone."""
    if setup.clients is None:
        raise InvalidInput(
            f"{executor} needs the clients' data, but clients= holds only their names. Pass a "
            "mapping of name to ClientData, or an executor that reaches real sites."
        )
