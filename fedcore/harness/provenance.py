"""What a run folder remembers of the experiment that made it."""

import hashlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from fedcore import open_run
from fedcore.data import FederatedData, Preprocessing
from fedcore.engine.arguments import mirror
from fedcore.errors import FedcoreWarning, InvalidInput, RunDamaged, RunMismatch
from fedcore.formats import decode_versioned
from fedcore.harness.dataset import fingerprint, load_data
from fedcore.harness.experiment import HIDDEN, Experiment, flattened
from fedcore.harness.history import has_started
from fedcore.harness.registry import names_code
from fedcore.ports.platform import Mirror
from fedcore.settings.run import MAY_CHANGE
from fedcore.stores import folder
from fedcore.training import LocalSGD

FORMAT = 1
EXPERIMENT = "experiment.json"
PREPROCESSING = "preprocessing.json"

_FREE = (
    *("name", "folder", "data", "schema", "sweep", "rounds", "stopping", "checkpointing"),
    *("workers", "executor", "device", "platform", "subscribers", "storage", "snapshots"),
    *MAY_CHANGE,
)
"""The keys that may change when a run goes on. The data's fingerprint stands in for its keys."""


class Provenance(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    experiment: dict[str, Any]
    data: str
    """The fingerprint of the clients' rows, or of the preprocessing where there are none."""

    @classmethod
    def of(cls, experiment: Experiment, data: FederatedData) -> "Provenance":
        table = structs.replace(experiment, folder=str(Path(experiment.folder).absolute())).public()
        table.pop("sweep", None)
        if (
            data.classification
            and isinstance(task := table.get("task"), dict)
            and not task.keys() & {"name", "optimizer"}
        ):
            usual = structs.asdict(LocalSGD())  # Spelling a default out changes nothing.
            table["task"] = {k: v for k, v in task.items() if k not in usual or v != usual[k]}
        encoding = hashlib.sha256(data.preprocessing.to_json().encode())
        return cls(
            experiment=table, data=fingerprint(data) if data.clients else encoding.hexdigest()
        )

    @classmethod
    def among(cls, assets: Mapping[str, bytes]) -> "Provenance | None":
        if EXPERIMENT not in assets:
            return None
        try:
            return decode_versioned(assets[EXPERIMENT], cls, EXPERIMENT, FORMAT)
        except msgspec.MsgspecError as error:
            raise RunDamaged(f"The run's {EXPERIMENT} is damaged: {error}") from None

    @classmethod
    def of_run(cls, run_dir: Path) -> "Provenance | None":
        """None if the folder holds no run, or one that no experiment made."""
        if not has_started(run_dir):
            return None
        with open_run(run_dir) as store:
            return cls.among(store.assets())

    def assets(self, data: FederatedData) -> dict[str, bytes]:
        return {
            EXPERIMENT: msgspec.json.format(msgspec.json.encode(self)),
            PREPROCESSING: data.preprocessing.to_json().encode(),
        }

    def binding(self) -> dict[str, Any]:
        """The settings that shape the weights of every round, by dotted key."""
        table = {
            key: value for key, value in self.experiment.items() if key not in _FREE and value != {}
        }
        return flattened(table)

    def check_continues(self, run_dir: Path) -> None:
        """Refuse to go on with a run that was begun with other settings or other data."""
        if (earlier := self.of_run(run_dir)) is None:
            return
        then, now = earlier.binding(), self.binding()
        fix = "Go on with what it had, or choose another run folder."
        for key in sorted(then.keys() | now.keys()):
            if then.get(key) != now.get(key):
                was, wanted = (side.get(key, "the default") for side in (then, now))
                raise RunMismatch(f"{run_dir} was begun with {key} = {was}, not {wanted}. {fix}")
        if earlier.data != self.data:
            then_data = earlier.experiment.get("data") or "the embedded digits"
            raise RunMismatch(f"{run_dir} was begun with other data or clients: {then_data}. {fix}")


class CheckedStorage(Struct, frozen=True):
    """Remote storage whose run must pass the same check as one that was in the folder."""

    mirror: Mirror
    provenance: Provenance

    def restore(self, folder: Path) -> None:
        self.mirror.restore(folder)
        self.provenance.check_continues(folder)

    def push(self, folder: Path, *, wait: bool) -> None:
        self.mirror.push(folder, wait=wait)


def remembered(run_dir: Path) -> Experiment | None:
    """The experiment that a run folder stores, if it is enough to resume the run.

    It is not if a secret was removed from it, or if it names code, since a folder never runs code.
    """
    earlier = Provenance.of_run(run_dir)
    if earlier is None or names_code(earlier.experiment) or HIDDEN in str(earlier.experiment):
        return None
    with open_run(run_dir) as store:
        rounds = store.planned_rounds()  # It may have been extended since.
    return Experiment.of(earlier.experiment | ({"rounds": rounds} if rounds else {}))


def restore(experiment: Experiment, run_dir: Path) -> None:
    """Bring the run back from its storage, if it has any, before the engine would."""
    with folder.locked(run_dir := run_dir.expanduser()):
        if (storage := mirror(experiment.storage, run_dir)) is not None:
            storage.restore(run_dir)


def with_fast(experiment: Experiment, run_dir: Path | None, *, if_new: bool) -> Experiment:
    """Set `task.fast` if the experiment leaves it open: as the run began, or else `if_new`."""
    task = {"name": experiment.task} if isinstance(experiment.task, str) else experiment.task
    if task.keys() & {"fast", "trainer"} or task.get("name", "LocalSGD") != "LocalSGD":
        return experiment
    if run_dir is not None and has_started(run_dir):
        earlier = Provenance.of_run(run_dir)
        begun = earlier and earlier.experiment.get("task")
        fast = isinstance(begun, dict) and begun.get("fast", False)
    else:
        fast = if_new
    return structs.replace(experiment, task={**task, "fast": True}) if fast else experiment


def data_as_begun(experiment: Experiment, data: FederatedData, run_dir: Path) -> FederatedData:
    """Where this release would fit other preprocessing to the same files, a run keeps its own."""
    earlier, now = Provenance.of_run(run_dir), Provenance.of(experiment, data)
    if earlier is None or earlier.data == now.data or not data.clients:
        return data
    if _how_read(earlier) != _how_read(now):
        return data
    with open_run(run_dir) as store:
        stored = Preprocessing.from_json(store.assets()[PREPROCESSING].decode())
    with suppress(InvalidInput):
        again = load_data(
            structs.replace(experiment, data=experiment.data | {"preprocessing": stored})
        )
        if fingerprint(again) == earlier.data:
            message = (
                f"{run_dir} goes on with the preprocessing that it began with. A new run would "
                "read this data otherwise, such as without its identifiers."
            )
            warnings.warn(FedcoreWarning(message, "preprocessing-kept"), stacklevel=1)
            return again
    return data


def _how_read(provenance: Provenance) -> dict[str, Any]:
    table = provenance.experiment.get("data", {})
    return {key: value for key, value in table.items() if key not in ("source", "test")}
