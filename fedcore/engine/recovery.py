"""Opening a run's storage, and finding the round to go on from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct, structs

from fedcore import modules
from fedcore.engine import identity
from fedcore.engine.recipe import Recipe
from fedcore.engine.surroundings import Surroundings
from fedcore.errors import RunDamaged
from fedcore.events import Event, RunStarted, StateDamaged
from fedcore.frameworks import framework_named
from fedcore.stores import Store, folder
from fedcore.stores.database import Database
from fedcore.stores.journal import Journal, Snapshot
from fedcore.stores.log import Log


class Books(Struct, frozen=True):
    """A run's storage, open for writing."""

    store: Store
    log: Log
    journal: Journal
    run_id: str


@contextmanager
def open_books(
    recipe: Recipe, around: Surroundings, announce: Callable[[list[Event]], None]
) -> Iterator[Books]:
    """A folder that is refused is left as it was."""
    path, run_id = recipe.folder, ""
    with ExitStack() as stack:
        if path is not None:
            stack.enter_context(folder.locked(path))
            if recipe.mirror is not None:
                recipe.mirror.restore(path)
            run_id = folder.claim(path)
            _refuse_lost_log(path)
        database = Database(path and path / folder.LOG, writable=True)
        stack.callback(database.close)
        store = Store(database, path)
        if (before := store.last(RunStarted)) is not None:
            identity.check_same(path, before, _opening(recipe, around))
        log = Log(database, announce)
        stack.callback(log.close)
        checkpoints = path and around.checkpoint_folder(path, run_id)
        yield Books(store, log, Journal(database, store, log, checkpoints), run_id)


def recover(recipe: Recipe, around: Surroundings, books: Books) -> tuple[int, Snapshot]:
    """Log the start, void what was unfinished, and return the newest round that is whole."""
    log, journal, setup = books.log, books.journal, recipe.setup
    opening = _opening(recipe, around)
    damage: list[StateDamaged] = []
    for round in journal.saved_rounds():
        try:
            snapshot = journal.restore(round)
        except RunDamaged as error:
            damage.append(StateDamaged(str(error), round=round))
            continue
        log.commit(structs.replace(opening, round=round), *damage)
        log.abandon_after(round)
        if not damage:
            journal.sweep()
        return round, snapshot
    if damage:
        problems = " ".join(each.problem for each in damage)
        raise RunDamaged(f"No saved state in {recipe.folder} is whole. {problems}")

    library = framework_named(setup.task.framework).assets(setup.model, setup.terms.layout)
    log.commit(opening, also=journal.keep_assets({**library, **recipe.assets}))
    journal.sweep()
    # The starting weights are saved too: the script that resumes may build another random model.
    weights, layout = modules.weights_of(setup.model, setup.terms.layout), setup.terms.layout
    local = {name: weights[name] for name in layout.having("local")}
    snapshot = Snapshot(layout.shared(weights), {"weights": local} if local else {})
    journal.complete(0, snapshot, None)
    return 0, snapshot


def _opening(recipe: Recipe, around: Surroundings) -> RunStarted:
    terms = recipe.setup.terms
    return RunStarted(
        rounds=terms.rounds,
        clients=len(recipe.roster),
        seed=terms.seed,
        layout=terms.layout,
        strategy=identity.describe(recipe.plan),
        context=around.context,
        framework=recipe.setup.task.framework,
    )


def _refuse_lost_log(path: Path) -> None:
    """Without this, the run would begin again and sweep its old weights away as leftovers."""
    log = path / folder.LOG
    if (not log.exists() or not log.stat().st_size) and any(path.glob("*/round-*.fct")):
        raise RunDamaged(
            f"{log} is missing or empty. Restore it from a copy, or name a new run_dir."
        )
