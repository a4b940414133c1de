"""One client's turn: train, test, or answer a stage's message."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from msgspec import Struct, structs
from torch import nn

from fedcore.clients import ClientData, ClientId, as_client_data
from fedcore.codec import states
from fedcore.context import Context
from fedcore.errors import InvalidTask
from fedcore.metrics import Metrics, Split
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.groups import ProximalStage
from fedcore.ports.jobs import Assignment, Broadcast, Outcome
from fedcore.ports.stage import (
    AnswersFromWorkload,
    Around,
    ClientContext,
    InteractiveStage,
    Update,
    Workload,
)
from fedcore.results import TestResult, TrainResult
from fedcore.weights import Weights
from fedcore.work import dynamic, notices, reporting, uploads
from fedcore.work.call import ClientCall, seed_of, unpacked
from fedcore.work.copying import copy_of
from fedcore.work.examples import count_examples, length_of
from fedcore.work.failures import failure, timed_out
from fedcore.work.frameworks import framework_named
from fedcore.work.logs import LogEntry
from fedcore.work.own_opacus import OpacusWatch, PublicNoise
from fedcore.work.replica import Replica
from fedcore.work.seeding import loaders_in, seed_globals, seed_loader
from fedcore.work.validation import check_finite, check_specs

R = TypeVar("R")


class Observer:
    """Callbacks that tell an executor what a worker is doing, so that it can relay and time
    that.
    """

    def began(self, position: int) -> None:
        """Called before the worker starts on the job's assignment at this position."""

    def calling(self, under_way: bool) -> None:
        """Called when user code that a timeout covers starts, and again when it ends."""

    def logged(self, client: ClientId | None, split: Split, name: str, value: float) -> None:
        """Called for each `Context.log`, perhaps on another thread."""

    def log_entry(self, entry: LogEntry) -> None:
        """Called when user code in a worker process writes to a logger. The host should `handle`
        the entry.
        """


class Prepared(Struct, frozen=True):
    """The parts of a turn that were already done for its whole block."""

    data: ClientData
    trained: tuple[TrainResult, Callable[[Weights], None]] | None = None
    """Its result in a group, and a function that writes its trained tensors."""


class ClientRunner:
    """Runs the turns of any clients, one after another, and turns their errors into outcomes.

    It seeds the process's global generators, so it needs its own process, or `borrowed_globals`
    around each call.
    """

    def __init__(
        self,
        setup: WorkerConfig,
        observer: Observer | None = None,
        build: Callable[[], nn.Module] | None = None,
        *,
        compares: bool = True,
    ) -> None:
        """`build` makes a private copy of the model; the default is a deep copy. Without
        `compares`, it is left to the sum to see whether an update is all zero."""
        self._setup = setup
        self._terms = terms = setup.terms
        self._observer = observer or Observer()
        self._device = torch.device(setup.device)
        self._replica = Replica(build or (lambda: copy_of(setup.model)), terms.layout, self._device)
        self._framework = framework_named(setup.task.framework)
        self._dtype = torch.get_default_dtype()
        self._travelling = terms.layout.having("parameter", "buffer", "counter")
        self._learnt = list(terms.layout.learnt())[::-1]
        self._compares = compares
        self._slow = self._device.type == "cpu" and reporting.slow_dtype(self._replica.model)
        self._deltas = terms.layout.deltas()
        self._sends_deltas = uploads.sends_deltas(terms)
        fixed = not (self._sends_deltas or terms.measure_bytes)
        self._size = sum(spec.nbytes for spec in self._travelling.values()) if fixed else 0
        self._opacus = OpacusWatch(terms, self._device)

    @property
    def model(self) -> nn.Module:
        return self._replica.model

    def train(
        self,
        assignment: Assignment,
        broadcast: Broadcast,
        loaded: Weights | None = None,
        prepared: Prepared | None = None,
    ) -> tuple[Outcome, Update | None]:
        """The update is as it would be sent, and is valid until this object's next call.

        `loaded` is the last update's `trained`, if that has been set to the broadcast's weights.
        """
        started = time.time()
        notices.begin()
        try:
            try:
                outcome, update = self._train(assignment, broadcast, loaded, prepared)
            except PublicNoise:  # From now on the seed is secret.
                outcome, update = self._train(assignment, broadcast, None, None)
        except (Exception, SystemExit) as error:
            outcome, update = failure(assignment.client, error), None
        timing = {"started": started, "seconds": time.time() - started}
        return structs.replace(outcome, notices=notices.raised(), **timing), update

    def fresh_model(self) -> nn.Module:
        """As a trainer would get it, but with any values in the tensors that travel."""
        self._restore_torch()
        self._replica.clean()
        return self.model

    def test(self, assignment: Assignment, broadcast: Broadcast) -> Outcome:
        """Run the tester on each of the client's "val" and "test" splits that it has."""
        notices.begin()
        try:
            outcome = self._test(assignment, broadcast)
        except (Exception, SystemExit) as error:
            outcome = structs.replace(failure(assignment.client, error), status="failed")
        return structs.replace(outcome, notices=notices.raised())

    def answer(self, assignment: Assignment, broadcast: Broadcast) -> Outcome:
        client = assignment.client
        assert client is not None
        try:
            ((place, message),) = assignment.notes.items()
            memory = unpacked(assignment.memory)
            stage = cast(InteractiveStage, self._terms.stages[place])
            if isinstance(stage, AnswersFromWorkload):
                data = self.data(client, broadcast)
                workload = Workload(task=self._setup.task, data=data, config=broadcast.config)
                return Outcome(client=client, reply=stage.answer_from(message, workload))
            reply = stage.answer(message, client, memory.setdefault(place, {}))
            return Outcome(client=client, reply=reply, memory=states.pack(memory))
        except (Exception, SystemExit) as error:
            return structs.replace(failure(client, error), status="failed")

    def _train(
        self,
        assignment: Assignment,
        broadcast: Broadcast,
        loaded: Weights | None,
        prepared: Prepared | None,
    ) -> tuple[Outcome, Update]:
        terms, client = self._terms, assignment.client
        assert client is not None
        data = self.data(client, broadcast) if prepared is None else prepared.data
        call = self._begin("train", data, assignment, broadcast, loaded)
        if in_group := prepared and prepared.trained:
            result, write = in_group
            call.meet_stages(self._replica)
            call.returned(result)
            write({name: tensor.data for name, tensor in self._replica.tensors.items()})
        else:
            with call.hooked(self._replica):
                result = call.returned(self._run_trainer(call.workload, call.context))
        examples = count_examples(result.examples, data.train, terms.max_examples)
        if not terms.client_metrics:
            examples = min(examples, 1) * terms.claimed_examples
        trained = self._replica.trained()
        more = {
            "dynamic": reporting.dynamic_to_send(trained, terms),
            "unchanged": self._is_unchanged(trained.tensors, broadcast),
        }
        update = self._update(client, examples, trained.tensors, broadcast)
        turn = (data, assignment, broadcast, trained.tensors)
        for stage, visit in zip(terms.stages, call.visits, strict=True):
            if in_group and isinstance(stage, ProximalStage):
                continue
            retrain, evaluate = partial(self._retrain, *turn, visit), partial(self._evaluate, *turn)
            update = stage.send(update, replace(visit, retrain=retrain, evaluate=evaluate))
        return self._outcome(result, data, update, broadcast, **call.kept(), **more), update

    def _retrain(
        self,
        data: ClientData,
        assignment: Assignment,
        broadcast: Broadcast,
        in_use: Weights,
        first: ClientContext,
        around: Around,
        state: dict[str, Any],
    ) -> TrainResult:
        with _preserved(in_use):
            call = self._begin("train", data, Assignment(assignment.client), broadcast)
            visit = replace(
                first,
                model=self._replica.model,
                tensors=self._replica.tensors,
                context=replace(call.context, state=state, log=lambda name, value: None),
                workload=call.workload,
                result=None,
            )
            with around(visit):
                visit.result = result = self._run_trainer(visit.workload, visit.context)
            return result

    def _evaluate(
        self, data: ClientData, assignment: Assignment, broadcast: Broadcast, in_use: Weights
    ) -> TestResult:
        if not self._setup.task.tests:
            raise InvalidTask("The strategy needs a tester's loss. Give the task a tester.")
        with _preserved(in_use):
            call = self._begin(
                "test", structs.replace(data, test=data.train), assignment, broadcast
            )
            return self._run_tester(call, replace(call.context, log=lambda name, value: None))

    def _is_unchanged(self, trained: Weights, broadcast: Broadcast) -> bool:
        start = broadcast.weights
        return self._compares and all(
            n in trained and torch.equal(trained[n], start[n]) for n in self._learnt
        )

    def _outcome(
        self,
        result: TrainResult,
        data: ClientData,
        update: Update,
        broadcast: Broadcast,
        **more: Any,
    ) -> Outcome:
        terms = self._terms
        return Outcome(
            client=update.client,
            metrics={"train": reporting.metrics_of(result)} if terms.client_metrics else {},
            examples={"train": update.examples},
            testable=data.val is not None or data.test is not None,
            size=self._size or uploads.size_as_sent(update, terms, broadcast.weights),
            **more,
        )

    def _update(
        self, client: ClientId, examples: int, tensors: Weights, broadcast: Broadcast
    ) -> Update:
        counters = {n: t for n, t in tensors.items() if n in self._travelling}
        check_specs(counters, self._travelling)
        trained, delta = {name: counters.pop(name) for name in self._deltas}, {}
        if self._sends_deltas:
            # Check here too: a stage could hide a NaN from the receiver, or keep it in its state.
            trained, delta = {}, uploads.subtract(trained, broadcast.weights, self._deltas)
            check_finite(delta)
        return Update(
            client=client,
            examples=examples,
            weight=examples,
            delta=delta,
            trained=trained,
            counters=counters,
        )

    def _test(self, assignment: Assignment, broadcast: Broadcast) -> Outcome:
        client, task = assignment.client, self._setup.task
        data = self.data(client, broadcast)
        metrics: Metrics = {}
        examples: dict[Split, int] = {}
        for split in ("val", "test"):
            rows = getattr(data, split)
            if rows is None or not task.tests or (client is not None and length_of(rows) == 0):
                continue
            call = self._begin(split, data, assignment, broadcast)
            result = self._run_tester(call, call.context)
            metrics[split] = reporting.metrics_of(result)
            unsized = result.examples is None and not length_of(rows)
            limit = self._terms.max_examples
            examples[split] = 1 if unsized else count_examples(result.examples, rows, limit)
        return Outcome(client=client, metrics=metrics, examples=examples)

    def data(self, client: ClientId | None, broadcast: Broadcast) -> ClientData:
        clients, central = self._setup.clients, self._setup.test_data
        if client is None:
            return central if isinstance(central, ClientData) else ClientData(test=central)
        if client in broadcast.clients:
            return broadcast.clients[client]
        assert clients is not None
        if type(clients) is not dict:  # A lazy mapping that draws its data gets the same each time.
            seed_globals(seed_of(self._terms, "data", 0, client), self._device)
        return as_client_data(client, clients[client])

    def _begin(
        self,
        split: Split,
        data: ClientData,
        assignment: Assignment,
        broadcast: Broadcast,
        loaded: Weights | None = None,
    ) -> ClientCall:
        """Undo what the last client left in the model and in the process, and seed this call."""
        workload = Workload(task=self._setup.task, data=data, config=broadcast.config)
        call = ClientCall(
            self._terms, split, workload, assignment, broadcast, self._device, self._observer.logged
        )
        self._restore_torch()
        self._replica.reset(
            broadcast.weights,
            broadcast.announced.get(dynamic.PLACE, {}),
            training=split == "train",
            loaded=loaded,
        )
        if self._slow:
            reporting.slow_matmuls(self._slow)
        seed_globals(call.context.seed, self._device)
        for loader in loaders_in(data):
            seed_loader(loader, call.context.seed)
        return call

    def _restore_torch(self) -> None:
        if torch.get_num_threads() != self._setup.threads:
            torch.set_num_threads(self._setup.threads)
        if not torch.is_grad_enabled():
            torch.set_grad_enabled(True)
        if torch.get_default_dtype() is not self._dtype:
            torch.set_default_dtype(self._dtype)

    def _run_trainer(self, workload: Workload, context: Context) -> TrainResult:
        model = self._replica.model
        with self._opacus.watching(model, workload.data):
            return self._called(workload.task.train, context, workload.data, workload.config)

    def _run_tester(self, call: ClientCall, context: Context) -> TestResult:
        workload = call.workload
        with call.hooked(self._replica):
            test = workload.task.test
            return self._called(test, context, workload.data, call.split, workload.config)

    def _called(self, function: Callable[..., R], context: Context, *arguments: Any) -> R:
        """`function(model, *arguments, context)`, in the framework's hook and the time limit."""
        model, (timeout, setting) = self._replica.model, self._setup.timeout_for(context.client)
        with self._framework.calling(model, context):
            if timeout is None:
                return function(model, *arguments, context)
            self._observer.calling(True)
            started = time.monotonic()
            try:
                result = function(model, *arguments, context)
            finally:
                self._observer.calling(False)
            # An executor that can end a call has done so by now. This is for those that cannot.
            if time.monotonic() - started > timeout:
                raise TimeoutError(timed_out(timeout, setting))
            return result


@contextmanager
def _preserved(tensors: Weights) -> Iterator[None]:
    """An update lies in the model's own memory, which another call overwrites."""
    saved = {name: tensor.clone() for name, tensor in tensors.items()}
    try:
        yield
    finally:
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])
