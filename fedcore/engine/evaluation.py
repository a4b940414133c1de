"""Testing without training. It reads a run's folder, if there is one, and writes nothing."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, cast

from torch import Tensor, nn

from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.engine import replay
from fedcore.engine.guarded_platform import GuardedPlatform
from fedcore.engine.health import RunHealth
from fedcore.engine.job_scheduler import JobScheduler
from fedcore.engine.recovery import first_snapshot
from fedcore.engine.result import RunResult
from fedcore.engine.round_metrics import RoundMetrics
from fedcore.engine.round_tests import finish_tests, start_tests
from fedcore.engine.run_config import RunConfig, on_this_machine
from fedcore.engine.steering import Steering
from fedcore.engine.warning_channel import WarningChannel
from fedcore.errors import InvalidInput, RunFailed
from fedcore.events import RoundCompleted
from fedcore.metrics import Metrics
from fedcore.ports.executor import ClusterInfo, WorkerConfig
from fedcore.ports.jobs import Broadcast, Outcome
from fedcore.ports.model import ModelHolder
from fedcore.ports.stage import Capability, capabilities_of
from fedcore.stores import Store, run_id
from fedcore.stores.database import Database
from fedcore.stores.log import EventLog
from fedcore.stores.paging import paged
from fedcore.weights import Weights, size_of, weights_digest
from fedcore.weights.modules import unwrap, weights_of
from fedcore.work import dynamic
from fedcore.work.attributes import same_values
from fedcore.work.copying import copy_of

Tested = Any
"""A `state_dict`, a model in the form in which the federation has it, a result, or None."""
StateOf = Callable[[ClientId], bytes | None]

_NOTHING = (
    "There is nothing to evaluate on. Pass a tester, and test_data= or clients with val or test "
    "data. Under privacy, clients are tested only with client_metrics=True."
)


def evaluate(run_config: RunConfig, weights: Tested) -> Metrics:
    with _evaluation(run_config, weights) as evaluation:
        return evaluation.test(evaluation.state_of, central=True)[0]


def cross_evaluate(
    run_config: RunConfig, weights: Tested
) -> dict[ClientId, dict[ClientId, Metrics]]:
    if run_config.setup.clients is None and run_config.setup.terms.layout.having("local"):
        raise InvalidInput("A site's local layers never leave it, so no other site can test them.")
    with _evaluation(run_config, weights) as evaluation:
        if not evaluation.clients:
            raise InvalidInput("No client is tested. Give them ClientData(val=...) or test=.")

        def row(owner: ClientId) -> dict[ClientId, Metrics]:
            theirs = _parts(evaluation.state_of(owner))

            def state_of(client: ClientId) -> bytes:
                own = _parts(evaluation.state_of(client)).get("user", {})
                return states.pack(theirs | {"user": own}, exact=True)

            outcomes = evaluation.test(state_of if personal else evaluation.state_of)[1]
            return {o.client: o.metrics for o in outcomes if o.client is not None and o.metrics}

        personal = run_config.setup.terms.layout.having("local")
        shared = None if personal else row(evaluation.roster[0])
        return {owner: dict(shared or row(owner)) for owner in evaluation.roster}


class _Evaluation:
    def __init__(
        self, run_config: RunConfig, store: Store, weights: Tested, stack: ExitStack
    ) -> None:
        setup, layout = run_config.setup, run_config.setup.terms.layout
        self._run_config, self._store = run_config, store
        last, local = replay.last_round(store), layout.having("local")
        start = weights_of(setup.model, layout)
        if local and last and store.path:  # This process may have built another random model.
            saved = store.states.read(last).server.get("weights", {})
            start |= {name: saved[name] for name in local if name in saved}
        if weights is None or isinstance(weights, RunResult):
            round = last
            stored = store.latest(as_stored=True)[1] if round else first_snapshot(setup).weights
        else:
            stored = _stored_form(weights, setup, start)
            round = last if local.keys() & stored.keys() else _round_of(stored, store) or last
        self._whole = bool(local.keys() & stored.keys())
        self._round, self._states_of = round, _round_of_states(round, run_config, store)
        self._log = stack.enter_context(
            closing(EventLog(Database(None, writable=True), lambda batch: None))
        )
        channel = WarningChannel(strict=run_config.settings.strict, origin=run_config.origin)
        channel.round = round
        self._health = RunHealth(channel, store, (), ())

        steering = Steering(run_config, store)
        now = steering.at(last + 1)
        self.roster = steering.clients_from(last + 1, last + 1)
        named = self.roster if now.test_clients is None else now.test_clients
        self.clients: Sequence[ClientId] = [c for c in named if c not in steering.without]
        if not self.clients and setup.test_data is None:
            raise InvalidInput(_NOTHING)
        if local and weights is not None and not (round or self._whole):
            self._health.warn(
                "local-layers-untrained",
                "The weights lack the clients' local layers, so those are tested as they began. "
                "Pass the run's result itself, or build the federation with its run_dir.",
            )
        changing = dynamic.part_of(stored, layout)
        fixed = {name: tensor for name, tensor in stored.items() if name not in changing}
        self._broadcast = Broadcast(
            round=round,
            rounds=now.rounds,
            weights=start | fixed,
            announced={dynamic.PLACE: changing} if changing else {},
            config=steering.settings(max(round, 1), store)[1].config,
            clients=now.data_of(self.clients),
        )
        cluster = ClusterInfo(roster=self.clients, cohort=len(self.clients) or 1)
        session = stack.enter_context(GuardedPlatform(run_config).executor().open(setup, cluster))
        size = size_of(self._broadcast.weights.values())
        self._scheduler = JobScheduler(session, self._log, threading.Event(), size)

    def state_of(self, client: ClientId) -> bytes | None:
        """A model that was given with its local layers is tested with those."""
        return None if self._whole else self._store.states.client(client, self._states_of)

    def test(self, state_of: StateOf, *, central: bool = False) -> tuple[Metrics, list[Outcome]]:
        central = central and self._run_config.setup.test_data is not None
        metrics = RoundMetrics(self._round, self._log, self._run_config.merge)
        group = start_tests(
            self._scheduler, self._broadcast, self.clients, state_of, central=central
        )
        outcomes = finish_tests(self._scheduler, group, metrics, self._health)
        if all(each.status != "done" for each in outcomes):
            raise RunFailed(
                f"Every test failed. Client {outcomes[0].client!r}: {outcomes[0].problem}"
            )
        if not any(each.examples for each in outcomes):
            raise InvalidInput(_NOTHING)
        self._health.channel.raise_if_strict()
        return metrics.merged(), outcomes


@contextmanager
def _evaluation(run_config: RunConfig, weights: Tested) -> Iterator[_Evaluation]:
    values = weights.values() if isinstance(weights, Mapping) else [weights]
    if isinstance(model := run_config.setup.model, ModelHolder) and not all(
        isinstance(each, Tensor | ModelHolder | RunResult | None) for each in values
    ):
        (holder := cast(ModelHolder, copy_of(model))).hold(weights)
        weights = holder
    if not isinstance(weights, Mapping | nn.Module | RunResult | None):
        raise InvalidInput(
            f"weights must be a state_dict, a model or a result, not {weights!r:.100}."
        )
    with ExitStack() as stack:
        if isinstance(weights, RunResult):
            store = weights.store
        elif run_config.past or (run_config.folder and run_id(run_config.folder)):
            store = stack.enter_context(replay.open_own(run_config, "evaluate()"))
        else:
            store = Store(Database(None, writable=True), None)
        yield _Evaluation(on_this_machine(run_config), store, weights, stack)


def _stored_form(
    weights: Mapping[str, Any] | nn.Module, setup: WorkerConfig, start: Weights
) -> Weights:
    """A trained model whose local layers are as they began, such as a result's, has none."""
    given = unwrap(weights).state_dict() if isinstance(weights, nn.Module) else weights
    stored = dynamic.stored_form(given, setup.model, layout := setup.terms.layout)
    moved = {n for n in layout.tensors if n in stored and not same_values(stored[n], start[n])}
    if moved and not moved & (local := layout.having("local")).keys():
        return {name: tensor for name, tensor in stored.items() if name not in local}
    return stored


def _round_of(stored: Weights, store: Store) -> int:
    """The newest round that ended with these weights, or 0. Release 0.1.0 logged no digests."""
    wanted, found, kept = weights_digest(stored), 0, set(store.checkpoints())
    for done in paged(store, RoundCompleted):
        digest = done.digest
        if not digest and done.round in kept:
            digest = weights_digest(store.load(done.round, as_stored=True))
        found = done.round if digest == wanted else found
    return found


def _round_of_states(round: int, run_config: RunConfig, store: Store) -> int:
    """Whose clients' states go with this round's weights."""
    last, whole = replay.last_round(store), sorted(store.states.rounds())
    if round == last or round in whole:
        return round
    if run_config.setup.terms.layout.having("local") or (
        Capability.WRAPS_TESTING in capabilities_of(*run_config.plan.stages)
    ):
        raise InvalidInput(
            f"These are the weights of round {round}, but the clients' own layers are kept only of "
            f"the rounds {whole[-20:]}. Keep more with snapshots=, or rebuild this one by a fork "
            f"with at={round} and rounds={round}, and evaluate that."
        )
    return last


def _parts(packed: bytes | None) -> dict[Any, Any]:
    return {} if packed is None else dict(states.unpack(packed))
