"""A run's weights as a file that needs no fedcore."""

import json
from pathlib import Path
from typing import Literal

from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import save_file

from fedcore import events, open_run
from fedcore.errors import InvalidInput
from fedcore.frameworks import framework_named
from fedcore.harness.history import best_checkpoint
from fedcore.harness.provenance import PREPROCESSING, Provenance
from fedcore.stores import Store
from fedcore.weights import Weights, weights_sha256

FORMAT = 1


class Exported(Struct, frozen=True):
    path: Path
    round: int
    complete: bool
    """False if the model also has frozen or local tensors, which a run does not hold."""


def export(
    run_dir: str | Path,
    destination: str | Path | None = None,
    *,
    round: int | Literal["last", "best"] = "last",
) -> Exported:
    """Write a kept round as safetensors, or as the folder that the run's framework loads."""
    with open_run(run_dir) as store:
        started = store.last(events.RunStarted)
        if started is None or store.last(events.RoundCompleted) is None:
            raise InvalidInput(f"{run_dir} has no completed round, so there is nothing to export.")
        number, weights = _chosen(store, round)
        assets = store.assets()
    if started.framework != "pytorch":
        path = Path(destination or Path(run_dir) / "export")
        framework_named(started.framework).export(weights, assets, path)
        return Exported(path, number, complete=True)

    metadata = {
        "format": "pt",
        "fedcore_export": str(FORMAT),
        "round": str(number),
        "weights_sha256": weights_sha256(weights),
    }
    if (provenance := Provenance.among(assets)) is not None:
        metadata["model"] = json.dumps(provenance.experiment.get("model", "mlp"))
    if PREPROCESSING in assets:
        metadata["preprocessing"] = assets[PREPROCESSING].decode()
    layout = started.layout
    tied = {alias: weights[name] for alias, name in layout.aliases.items() if name in weights}
    path = Path(destination or run_dir)
    if path.is_dir() or not path.suffix:
        path /= "model.safetensors"
    _write(weights | tied, metadata, path)
    return Exported(
        path, number, complete=not layout.frozen and weights.keys() >= layout.tensors.keys()
    )


def _chosen(store: Store, round: int | str) -> tuple[int, Weights]:
    if round == "best":
        if (best := best_checkpoint(store, Path())) is None:
            raise InvalidInput('No kept round was tested, so none is best. Export "last".')
        round = best.round
    if isinstance(round, int) and round in store.checkpoints():
        return round, store.load(round)
    last, weights = store.latest()
    if round not in ("last", last):
        kept = sorted({*store.checkpoints(), last})
        raise InvalidInput(f'Round {round} is not kept. Choose "last", "best" or one of {kept}.')
    return last, weights


def _write(weights: Weights, metadata: dict[str, str], path: Path) -> None:
    # The format refuses tensors that share memory, and a strict load needs every name.
    seen: set[int] = set()
    for name, tensor in weights.items():
        storage = tensor.untyped_storage().data_ptr()
        weights[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(weights, partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        if partial.exists():
            partial.unlink()
        raise InvalidInput(f"{path} cannot be written: {error}. Choose another place.") from None
