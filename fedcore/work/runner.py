"""A whole job in one process, as every simulating executor runs it."""

from collections.abc import Callable

import torch
from msgspec import structs
from torch import nn

from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Job, Outcome, Result
from fedcore.weights import Weights
from fedcore.weights.devices import make_current, place_for
from fedcore.work.block_tasks import grouping_of
from fedcore.work.client import ClientRunner, Observer, Prepared
from fedcore.work.failures import failure
from fedcore.work.groups import GroupRunner
from fedcore.work.sums import Block
from fedcore.work.validation import UpdateValidator


class Runner:
    """A worker of a simulation: it trains a job's clients, checks their updates and sums them.

    It seeds the process's global generators, so it needs its own process, or `borrowed_globals`
    around each call.

    Args:
        setup: The task, the model and the clients' data.
        observer: Is told what the worker is doing.
        build: Makes the worker's own copy of the model. The default is a deep copy.
        worker: The worker's number in the log.
    """

    def __init__(
        self,
        setup: WorkerConfig,
        observer: Observer | None = None,
        build: Callable[[], nn.Module] | None = None,
        worker: int = 0,
    ) -> None:
        self.terms = setup.terms
        self._device = torch.device(setup.device)
        make_current(self._device)
        self._observer = observer or Observer()
        self._validator = UpdateValidator(setup.terms)
        compares = not self._validator.fusable
        self._client = ClientRunner(setup, self._observer, build, compares=compares)
        self._worker = worker
        self._loaded: Weights = {}
        """The model's tensors that hold the last job's weights again."""
        self._start: Broadcast | None = None
        self._groups = None
        if not self.terms.raw_updates and (trainer := grouping_of(setup.task)) is not None:
            self._groups = GroupRunner(trainer, setup, self._client, self._observer, worker)

    def perform(self, job: Job, into: Weights | None = None) -> Result:
        """Run the job's clients in order. `into` is memory for their summed delta."""
        make_current(self._device)  # This may be another thread than the one that built it.
        job = structs.replace(job, broadcast=on_device(job.broadcast, self._device))
        last, self._start = self._start, job.broadcast
        if job.kind != "train" or self._groups or not _same_weights(last, job.broadcast):
            self._loaded = {}
        if self._groups is not None and job.kind == "train":
            return self._groups.perform(job, into, self._turn)
        block = Block(self.terms, into)
        for position, assignment in enumerate(job.assignments):
            if job.kind == "train" and assignment.excuse is None:
                self._turn(block, job, position)
                continue
            self._observer.began(position)
            if assignment.excuse is not None:
                block.add(assignment.excused())
            elif job.kind == "test":
                block.add(self._client.test(assignment, job.broadcast))
            else:
                block.add(self._client.answer(assignment, job.broadcast))
        return block.result()

    def _turn(
        self, block: Block, job: Job, position: int, prepared: Prepared | None = None
    ) -> Outcome:
        """Train one client, check its update, and add it to the block."""
        self._observer.began(position)
        assignment, broadcast = job.assignments[position], job.broadcast
        outcome, update = self._client.train(assignment, broadcast, self._loaded, prepared)
        outcome, self._loaded = structs.replace(outcome, worker=self._worker), {}
        try:
            if update is None or self.terms.raw_updates:
                block.add(outcome, update)
            elif self._validator.can_fuse(update, broadcast, first=block.empty):
                block.add_trained(outcome, update, broadcast.weights)
                self._loaded = update.trained
            else:
                block.add(outcome, self._validator.accept(update, broadcast, fitted=True))
        except InvalidUpdate as error:
            outcome = structs.replace(failure(outcome.client, error), worker=self._worker)
            block.add(outcome)
        return outcome


def _same_weights(last: Broadcast | None, now: Broadcast) -> bool:
    """Shared memory is used again in later rounds, so the same tensors are not enough."""
    if last is None or last.weights is not now.weights:
        return False
    return (last.round, last.staleness) == (now.round, now.staleness)


def on_device(broadcast: Broadcast, device: torch.device) -> Broadcast:
    if device.type == "cpu":
        return broadcast

    def moved(tensors: Weights) -> Weights:
        return {name: t.to(place_for(t.dtype, device)) for name, t in tensors.items()}

    announced = {place: moved(tensors) for place, tensors in broadcast.announced.items()}
    return structs.replace(broadcast, weights=moved(broadcast.weights), announced=announced)


def require_data(setup: WorkerConfig, executor: str) -> None:
    """Raise `InvalidInput` if the federation has only its clients' names, from which the named
    `executor` cannot simulate them.
    """
    if setup.clients is None:
        raise InvalidInput(
            f"{executor} needs the clients' data, but clients= holds only their names. Pass a "
            "mapping of name to ClientData, or an executor that reaches real sites."
        )
