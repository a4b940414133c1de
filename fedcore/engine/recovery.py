"""Opening a run's storage, and finding the round to go on from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from msgspec import Struct, structs
from torch.nn import Parameter

from fedcore import codec
from fedcore.engine import fingerprint, identity
from fedcore.engine.guarded_platform import GuardedPlatform
from fedcore.engine.run_config import RunConfig
from fedcore.errors import RunDamaged
from fedcore.events import Event, RoundCompleted, RunStarted, StateDamaged
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Notice
from fedcore.stores import Store, folder
from fedcore.stores.committer import RoundCommitter, Snapshot
from fedcore.stores.database import Database
from fedcore.stores.files import TensorFiles
from fedcore.stores.folder_watch import FolderWatch
from fedcore.stores.log import EventLog
from fedcore.stores.store import CONSTANTS
from fedcore.weights import is_plain, modules
from fedcore.work import dynamic
from fedcore.work.frameworks import framework_named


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
            stack.enter_context(folder.locked(path))
            if run_config.mirror is not None:
                run_config.mirror.restore(path)
            run_id = folder.claim(path)
            _refuse_lost_log(path)
        database = Database(path and path / folder.LOG, writable=True)
        stack.callback(database.close)
        store = Store(database, path, files := TensorFiles(database, path))
        if (before := store.last(RunStarted)) is not None:
            identity.check_same(path, before, _opening(run_config, guarded), run_config)
        log = EventLog(database, announce)
        stack.callback(log.close)
        checkpoints = path and guarded.checkpoint_folder(path, run_id)
        watch = stack.enter_context(closing(FolderWatch(path, run_id, database))) if path else None
        committer = RoundCommitter(database, files, log, checkpoints)
        yield RunStorage(store, files, log, committer, run_id, watch)


def recover(
    run_config: RunConfig, guarded: GuardedPlatform, storage: RunStorage
) -> tuple[int, Snapshot]:
    """Log the start, void what was unfinished, and return the newest round that is whole."""
    log, committer, setup = storage.log, storage.committer, run_config.setup
    opening = _opening(run_config, guarded)
    if run_config.folder is not None:
        opening = structs.replace(opening, fingerprint=fingerprint.fingerprint(run_config))
    damage: list[StateDamaged] = []
    for round in committer.saved_rounds():
        try:
            snapshot = committer.restore(round)
        except RunDamaged as error:
            damage.append(StateDamaged(str(error), round=round))
            continue
        log.commit(structs.replace(opening, round=round), *damage)
        log.abandon_after(round)
        if not damage:
            committer.sweep()
        return round, snapshot
    if damage:
        problems = " ".join(each.problem for each in damage)
        raise RunDamaged(f"No saved state in {run_config.folder} is whole. {problems}")

    library = framework_named(setup.task.framework).assets(setup.model, setup.terms.layout)
    log.commit(
        opening, also=committer.keep_assets({**library, **_constants(setup), **run_config.assets})
    )
    committer.sweep()
    # The starting weights are saved too: the script that resumes may build another random model.
    weights, layout = modules.weights_of(setup.model, setup.terms.layout), setup.terms.layout
    local = {name: weights[name] for name in layout.having("local")}
    extra = dynamic.extra_state(dynamic.with_extra_state(setup.model))
    snapshot = Snapshot(layout.shared(weights) | extra, {"weights": local} if local else {})
    committer.complete(0, snapshot, None)
    return 0, snapshot


def reopening_notices(run_config: RunConfig, store: Store, round: int) -> Iterator[Notice]:
    """How this start differs from the last one that completed a round."""
    if (done := store.last(RoundCompleted)) is None:
        return
    *earlier, now = store.events(RunStarted)
    before = [each for each in earlier if each.seq < done.seq][-1]
    where, finished = run_config.folder, round >= run_config.plan.rounds
    if found := "; ".join(fingerprint.differences(before.fingerprint, now.fingerprint)):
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
    if round > run_config.plan.rounds:
        yield Notice(
            "fewer-rounds",
            f"rounds={run_config.plan.rounds}, but the run in {where} has completed {round}, and "
            "the result is that round's. For an earlier one, use result.store.load(round) if it "
            "was kept, or name a new run_dir.",
            str(run_config.plan.rounds),
        )


def _constants(setup: WorkerConfig) -> dict[str, bytes]:
    """Buffers such as an attention mask, if they are all that a strict load would lack."""
    layout = setup.terms.layout
    known = layout.tensors.keys() | layout.aliases.keys()
    staying = {n: t for n, t in modules.named_tensors(setup.model) if n not in known}
    buffers = all(is_plain(t) and not isinstance(t, Parameter) for t in staying.values())
    return {CONSTANTS: codec.encode(staying)} if staying and buffers else {}


def _opening(run_config: RunConfig, guarded: GuardedPlatform) -> RunStarted:
    terms = run_config.setup.terms
    return RunStarted(
        rounds=terms.rounds,
        clients=len(run_config.roster),
        seed=terms.seed,
        layout=terms.layout,
        strategy=identity.describe(run_config.plan),
        context=guarded.context,
        framework=run_config.setup.task.framework,
    )


def _refuse_lost_log(path: Path) -> None:
    """Without this, the run would begin again and sweep its old weights away as leftovers."""
    log = path / folder.LOG
    if (not log.exists() or not log.stat().st_size) and any(path.glob("*/round-*.fct")):
        raise RunDamaged(
            f"{log} is missing or empty. Restore it from a copy, or name a new run_dir."
        )
