"""A run's weights as a file that needs no fedcore."""

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from fedcore import codec, events, open_run
from fedcore.codec import states
from fedcore.errors import InvalidInput
from fedcore.harness.history import best_checkpoint
from fedcore.harness.provenance import PREPROCESSING, Provenance
from fedcore.harness.registry import PartSpec
from fedcore.stores import Store
from fedcore.stores.store import CONSTANTS
from fedcore.weights import Weights, weights_sha256
from fedcore.work import dynamic
from fedcore.work.frameworks import PLAIN, framework_named

FORMAT = 1
FILE_NAME = "model.safetensors"
_EXTRA_STATE = "extra_state"


class Exported(Struct, frozen=True):
    """What `export` wrote."""

    path: Path
    """The file or folder."""
    round: int
    """The round whose weights it holds."""
    complete: bool
    """False if the model has more: frozen or local tensors, or dynamic state that a HuggingFace
    folder has no place for, as beside an adapter."""


def export(
    run_dir: str | Path,
    destination: str | Path | None = None,
    *,
    round: int | Literal["last", "best"] = "last",
) -> Exported:
    """Write a kept round of a run as safetensors, or as the folder that HuggingFace loads.

    The file has every name of a tied tensor, so `load_state_dict` can be strict. The export of an
    experiment also holds the model's name and the preprocessing, for
    [`Predictor`][fedcore.harness.Predictor].

    Args:
        run_dir: The run folder. The run may still be going.
        destination: The file to write. A folder, or a path without a suffix, stands for
            `model.safetensors` in it. The default is the run folder, or `export` in it for
            HuggingFace.
        round: `"last"`, `"best"`, or the number of a round that was kept.

    Returns:
        The `path` and the `round` that were written, and whether the model is `complete`. It is not
            if it has tensors that the run does not hold, such as the clients' local ones.
    """
    with open_run(run_dir) as store:
        started = store.last(events.RunStarted)
        if started is None or store.last(events.RoundCompleted) is None:
            raise InvalidInput(f"{run_dir} has no completed round, so there is nothing to export.")
        if started.strategy.get("stages.0") == "StudyQuestions":
            raise InvalidInput(
                f"{run_dir} holds a study, which has no model to export. `fedcore study` and "
                "`fedcore serve` write its results to results/ in it."
            )
        number, weights = chosen_round(store, round)
        assets, whole = store.assets(), store.state_dict(weights)
    framework, layout = framework_named(started.framework), started.layout
    path = Path(os.path.expanduser(destination or run_dir))  # noqa: PTH111 - `Path` would raise
    if started.framework != PLAIN:  # A library rebuilds the whole model from the run's assets.
        path = path if destination else path / "export"
        written = framework.export(weights, assets, path) or ()
        missing = dynamic.part_of(weights, layout).keys() - written
        return Exported(path, number, complete=not (missing or layout.having("local")))

    if path.is_dir() or not path.suffix:
        path /= FILE_NAME
    provenance = Provenance.among(assets)
    save_model(
        path,
        whole,
        round=number,
        digest=weights_sha256(weights),
        model=None if provenance is None else provenance.experiment.get("model", "mlp"),
        preprocessing=assets[PREPROCESSING].decode() if PREPROCESSING in assets else None,
    )
    tensors = {name for name, value in whole.items() if isinstance(value, Tensor)}
    unfrozen = not layout.frozen or CONSTANTS in assets
    expected = {*(layout.renamed.get(name, name) for name in layout.tensors), *whole}
    return Exported(path, number, complete=unfrozen and tensors >= expected)


def save_model(
    path: Path,
    state: Mapping[str, Any],
    *,
    round: int,
    digest: str,
    model: PartSpec | None,
    preprocessing: str | None,
) -> None:
    """Write a `state_dict` as one file, with all that `Predictor` needs in its metadata."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    rest = {name: value for name, value in state.items() if name not in tensors}
    texts = {
        "fedcore_export": str(FORMAT),
        "round": str(round),
        "weights_sha256": digest,
        "model": model and json.dumps(model),
        "preprocessing": preprocessing,
        _EXTRA_STATE: rest and base64.b64encode(states.pack(rest, exact=True)).decode(),
    }
    metadata = {key: text.encode() for key, text in texts.items() if isinstance(text, str)}
    framework_named(PLAIN).export(tensors, metadata, path)


def load_state_dict(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read an export as a `state_dict`, with any extra state that is not a tensor.

    Nothing is unpickled.
    """
    with safe_open(path, "pt") as file:
        packed = (file.metadata() or {}).get(_EXTRA_STATE)
    try:
        rest = dict(states.unflatten(codec.decode(base64.b64decode(packed)))) if packed else {}
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The extra state in {path} is damaged: {error}") from None
    return rest | load_file(path)


def chosen_round(store: Store, round: int | str) -> tuple[int, Weights]:
    if round == "best":
        if (best := best_checkpoint(store, Path())) is None:
            raise InvalidInput('No kept round was tested, so none is best. Choose "last".')
        round = best.round
    if isinstance(round, int) and round in store.checkpoints():
        return round, store.load(round, as_stored=True)
    last, weights = store.latest(as_stored=True)
    if round not in ("last", last):
        kept = sorted({*store.checkpoints(), last})
        raise InvalidInput(f'Round {round} is not kept. Choose "last", "best" or one of {kept}.')
    return last, weights
