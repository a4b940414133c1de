"""What a run remembers of its model, so that it can be exported without the model at hand."""

from collections.abc import Mapping

import msgspec

from fedcore.errors import RunDamaged
from fedcore.formats import decode_versioned

MANIFEST = "huggingface.json"
FROZEN = "huggingface-frozen"
"""The asset with the tensors that an export needs and the run does not train, encoded."""
FORMAT = 1


class ExportManifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    files: dict[str, str]
    """Each file that is copied as it is, by its path in the folder, to its asset's name."""
    tensors: dict[str, dict[str, str]]
    """Each safetensors file, by its path: the library's name of each tensor, to the model's."""
    source: str = ""
    """Where a whole model was loaded from, which is where its tokenizer is."""
    obstacle: str = ""
    """Why the model cannot be exported, if it cannot."""

    @classmethod
    def among(cls, assets: Mapping[str, bytes]) -> "ExportManifest":
        try:
            return decode_versioned(assets[MANIFEST], cls, MANIFEST, FORMAT)
        except (KeyError, msgspec.MsgspecError) as error:
            raise RunDamaged(f"The run's {MANIFEST} is missing or damaged: {error}") from error
