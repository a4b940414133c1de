"""Opening a run's storage, and finding the round to go on from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path

from msgspec import Struct, structs
from torch.nn import Parameter

from fedcore import codec
from fedcore.engine import fingerprint, identity
from fedcore.engine.guarded_platform import GuardedPlatform
from fedcore.engine.run_config import Past, RunConfig
from fedcore.engine.steering import Steering
from fedcore.errors import RunDamaged
from fedcore.events import (
    ClientsAdded,
    ClientsRemoved,
    Event,
    RoundCompleted,
    RunStarted,
    StateDamaged,
)
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Notice
from fedcore.ports.plan import ENDLESS
from fedcore.stores import Store, folder
from fedcore.stores.committer import RoundCommitter, metric_rows
from fedcore.stores.database import Database
from fedcore.stores.files import TensorFiles
from fedcore.stores.folder_watch import FolderWatch
from fedcore.stores.log import EventLog
from fedcore.stores.saved_states import Snapshot
from fedcore.stores.store import CONSTANTS
from fedcore.weights import is_plain, modules
from fedcore.work import dynamic
from fedcore.work.frameworks import framework_named

_PAGE = 10_000


class RunStorage(Struct, frozen=True):
    """A run's storage, open for writing."""

    store: Store
    files: TensorFiles
    log: EventLog
    committer: RoundCommitter
    run_id: str
    watch: FolderWatch | None


@contextmanager
def open_storage(
    run_config: RunConfig, guarded: GuardedPlatform, announce: Callable[[list[Event]], None]
) -> Iterator[RunStorage]:
    """A folder that is refused is left as it was."""
    path, run_id = run_config.folder, ""
    with ExitStack() as stack:
        if path is not None:
            lease = stack.enter_context(folder.locked(path))
            if run_config.mirror is not None:
                run_config.mirror.restore(path)
            run_id = folder.claim(path)
            _refuse_lost_log(path)
        database = Database(path and path / folder.LOG, writable=True)
        stack.callback(database.close)
        store = Store(database, path, files := TensorFiles(database, path))
        if (before := store.last(RunStarted)) is not None:
            identity.check_same(path, before, identity.opening(run_config), run_config)
        log = EventLog(database, announce)
        stack.callback(log.close)
        checkpoints = path and guarded.checkpoint_folder(path, run_id)
        watch = None
        if path is not None:
            watch = stack.enter_context(closing(FolderWatch(path, run_id, database, lease)))
        committer = RoundCommitter(database, files, log, checkpoints)
        yield RunStorage(store, files, log, committer, run_id, watch)


def inherit(
    run_config: RunConfig, guarded: GuardedPlatform, storage: RunStorage, past: Past
) -> None:
    """Begin an empty run after another's rounds. It counts as empty until the last commit."""
    log, committer = storage.log, storage.committer
    committer.forget_unfinished_start()
    opening = _opening(run_config, guarded, Steering(run_config, storage.store))
    _log_first_start(run_config, storage, opening)
    history = iter(past.history)
    while page := list(islice(history, _PAGE)):
        done = (each for each in page if isinstance(each, RoundCompleted))
        log.commit(*page, also=[row for each in done for row in metric_rows(each)])
    for client, state in past.clients:
        committer.clients.put(client, past.round, state)
    committer.clients.settle(past.round, counts=True)
    committer.begin(past.round, past.snapshot, past.lasting)


def recover(
    run_config: RunConfig, guarded: GuardedPlatform, storage: RunStorage, steering: Steering
) -> tuple[int, Snapshot]:
    """Log the start, void what was unfinished, and return the newest round that is whole."""
    log, committer = storage.log, storage.committer
    opening = _opening(run_config, guarded, steering)
    damage: list[StateDamaged] = []
    for round in committer.saved_rounds():
        try:
            snapshot = committer.restore(round)
        except RunDamaged as error:
            damage.append(StateDamaged(str(error), round=round))
            continue
        if run_config.recording is None:
            steering.clients_from(round + 1)
        log.commit(_steered(opening, steering, round), *damage)
        log.abandon_after(round)
        if not damage:
            committer.sweep()
        return round, snapshot
    if damage:
        problems = " ".join(each.problem for each in damage)
        raise RunDamaged(f"No saved state in {run_config.folder} is whole. {problems}")

    committer.forget_unfinished_start()
    _log_first_start(run_config, storage, opening)
    # The starting weights are saved too: the script that resumes may build another random model.
    committer.begin(0, snapshot := first_snapshot(run_config.setup))
    return 0, snapshot


def first_snapshot(setup: WorkerConfig) -> Snapshot:
    weights, layout = modules.weights_of(setup.model, setup.terms.layout), setup.terms.layout
    local = {name: weights[name] for name in layout.having("local")}
    extra = dynamic.extra_state(dynamic.with_extra_state(setup.model))
    return Snapshot(layout.shared(weights) | extra, {"weights": local} if local else {})


def _opening(run_config: RunConfig, guarded: GuardedPlatform, steering: Steering) -> RunStarted:
    marks, last = {}, steering.at(ENDLESS)
    if run_config.folder is not None:
        marks = fingerprint.fingerprint(run_config)
        marks |= fingerprint.of_clients(run_config, last.roster, last.added)
    return structs.replace(identity.opening(run_config), context=guarded.context, fingerprint=marks)


def _steered(opening: RunStarted, steering: Steering, round: int) -> RunStarted:
    setup = steering.at(round + 1)
    rounds = None if setup.rounds == ENDLESS else setup.rounds
    return structs.replace(opening, round=round, rounds=rounds, clients=len(setup.roster))


def _log_first_start(run_config: RunConfig, storage: RunStorage, opening: RunStarted) -> None:
    setup, assets = run_config.setup, dict[str, bytes]()
    if run_config.recording is None:
        library = framework_named(setup.task.framework).assets(setup.model, setup.terms.layout)
        assets = {**library, **_constants(setup), **run_config.assets}
    storage.log.commit(opening, also=storage.committer.keep_assets(assets))
    storage.committer.sweep()


def reopening_notices(run_config: RunConfig, store: Store, round: int) -> Iterator[Notice]:
    """How this start differs from the last one that completed a round."""
    if (done := store.last(RoundCompleted)) is None:
        return
    *earlier, now = store.events(RunStarted)
    before = [each for each in earlier if each.seq < done.seq][-1]
    rounds = now.rounds or ENDLESS
    where, finished = run_config.folder, round >= rounds
    kinds: tuple[type[ClientsAdded | ClientsRemoved], ...] = ClientsAdded, ClientsRemoved
    marks = before.fingerprint
    for command in store.events(*kinds, after=before.seq)[-1:]:
        marks = marks | command.fingerprint
    if found := "; ".join(fingerprint.differences(marks, now.fingerprint)):
        outcome = (
            "It has all its rounds, so nothing is trained, and its model and metrics are of then."
            if finished
            else f"From round {round + 1} on it mixes the two."
        )
        yield Notice(
            "run-differs",
            f"The run in {where} was trained with something else. What differs: {found}. {outcome} "
            "To train afresh, name a new run_dir.",
            found[:200],
        )
    if round > rounds:
        yield Notice(
            "fewer-rounds",
            f"rounds={rounds}, but the run in {where} has completed {round}, and "
            "the result is that round's. For an earlier one, use result.store.load(round) if it "
            "was kept, or name a new run_dir.",
            str(rounds),
        )


def _constants(setup: WorkerConfig) -> dict[str, bytes]:
    """Buffers such as an attention mask, if they are all that a strict load would lack."""
    layout = setup.terms.layout
    known = layout.tensors.keys() | layout.aliases.keys()
    staying = {n: t for n, t in modules.named_tensors(setup.model) if n not in known}
    buffers = all(is_plain(t) and not isinstance(t, Parameter) for t in staying.values())
    return {CONSTANTS: codec.encode(staying)} if staying and buffers else {}


def _refuse_lost_log(path: Path) -> None:
    """Without this, the run would begin again and sweep its old weights away as leftovers."""
    log = path / folder.LOG
    if (not log.exists() or not log.stat().st_size) and any(path.glob("*/round-*.fct")):
        raise RunDamaged(
            f"{log} is missing or empty. Restore it from a copy, or name a new run_dir."
        )
