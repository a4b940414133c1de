"""Predicting on new rows from an exported model."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedcore.data import Preprocessing
from fedcore.data.inputs import Columns
from fedcore.data.tables.options import TableOptions
from fedcore.data.targets import LabelColumns
from fedcore.errors import InvalidInput, NewerFormat
from fedcore.harness.assembly import seeded_model
from fedcore.harness.exporting import FILE_NAME, FORMAT, load_state_dict
from fedcore.harness.registry import PartSpec, describe, names_code

_BATCH = 256


class Predictor:
    """Predicts on raw rows with an exported model, its preprocessing and its label names.

    Args:
        path: The export of an experiment's run, or the folder that holds `model.safetensors`.
        model: A module to load the weights into, or the `module:function` that made it. A built-in
            model is rebuilt from the file, but a file never runs code, so any other needs this.

    Attributes:
        model: The module with the exported weights, in evaluation mode.
        preprocessing: The run's [`Preprocessing`][fedcore.data.Preprocessing].
    """

    def __init__(self, path: str | Path, model: nn.Module | PartSpec | None = None) -> None:
        path = Path(os.path.expanduser(path))  # noqa: PTH111 - `Path` would raise
        path = path / FILE_NAME if path.is_dir() else path
        metadata = _metadata(path)
        self.preprocessing = Preprocessing.from_json(metadata["preprocessing"])
        if not isinstance(model, nn.Module):
            outputs = self.preprocessing.outputs
            part = _model_spec(json.loads(metadata["model"]), model)
            model = seeded_model(part, Path(), self.preprocessing.input_shape, outputs)
        try:
            model.load_state_dict(load_state_dict(path))
        except RuntimeError as error:
            raise InvalidInput(
                f"{path} was not trained with this model, or the run kept some of its layers "
                f"frozen or at the clients, so that the export lacks them. {error}"
            ) from None
        self.model = model.eval()

    def predict(self, rows: Any) -> list[Any]:
        """Give a class's name, or a number in the label's unit, for each row.

        The rows are those of [`Preprocessing.encode`][fedcore.data.Preprocessing.encode].
        """
        return self._decoded(self.preprocessing.encode(rows))

    def predict_file(self, path: str | Path) -> list[Any]:
        """Predict on a table, which need not have the label, or on a file of arrays or images."""
        return self._decoded(self.preprocessing.encode_file(path))

    def probabilities(self, rows: Any) -> list[dict[str, float]]:
        """Give the probability of each class by its name, for each row.

        With several label columns, it is that of each column's second class.
        """
        return self._probabilities(self.preprocessing.encode(rows))

    def probabilities_file(self, path: str | Path) -> list[dict[str, float]]:
        """Give the probabilities for each row of a file."""
        return self._probabilities(self.preprocessing.encode_file(path))

    @property
    def table_options(self) -> TableOptions | None:
        """The options that tables are read with, or None if the model takes arrays."""
        inputs = self.preprocessing.inputs
        return inputs.options if isinstance(inputs, Columns) else None

    def _decoded(self, inputs: Tensor) -> list[Any]:
        return list(self.preprocessing.decode(self._outputs(inputs)))

    def _probabilities(self, inputs: Tensor) -> list[dict[str, float]]:
        if not (names := self.preprocessing.labels):
            raise InvalidInput("This model predicts a number, which has no probabilities.")
        logits = self._outputs(inputs).double()
        several = isinstance(self.preprocessing.target, LabelColumns)
        shares = logits.sigmoid() if several else logits.softmax(1)
        return [dict(zip(names, row, strict=True)) for row in shares.tolist()]

    @torch.no_grad()
    def _outputs(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.model(batch) for batch in inputs.split(_BATCH)])


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        problem = f"is not an exported model ({error})" if path.exists() else "does not exist"
        raise InvalidInput(f"{path} {problem}. Make one with: fedcore export RUN_DIR") from None
    if metadata.get("fedcore_export", str(FORMAT)) != str(FORMAT):
        raise NewerFormat(f"{path} has format {metadata['fedcore_export']}. Upgrade fedcore.")
    if not metadata.keys() >= {"model", "preprocessing"}:
        raise InvalidInput(
            f"{path} holds weights alone, since no experiment made its run. "
            "Load them with safetensors.torch.load_file."
        )
    return metadata


def _model_spec(recorded: PartSpec, given: PartSpec | None) -> PartSpec:
    if isinstance(given, str) and isinstance(recorded, dict):
        recorded = {**recorded, "name": ""}
        if not names_code(recorded):
            return {**recorded, "name": given}
    if given is None and names_code(recorded):
        raise InvalidInput(
            f"The model {describe(recorded)} is not built in, and a file may not run code. "
            "Name it yourself, with --model module:function."
        )
    return given or recorded
