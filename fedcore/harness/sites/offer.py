"""What a coordinator tells sites of its experiment. It holds no row, path or secret."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from fedcore.data import Preprocessing, ZScore
from fedcore.data.inputs import Columns
from fedcore.data.schema.definition import Schema
from fedcore.errors import InvalidInput
from fedcore.formats import decode_versioned
from fedcore.harness.registry import PartSpec
from fedcore.settings.checks import number

FORMAT = 1
_KEY = "fedcore-experiment"


class ExperimentOffer(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    model: PartSpec
    strategy: str
    rounds: int
    """With `strategy`, only to show: the run's terms are what counts."""
    privacy: list[str] = []
    """The names of the run's mechanisms."""
    schema: Schema | None = None
    scales: dict[str, ZScore] | None = None
    """With a schema, None asks the sites for them, and training is the next run."""
    preprocessing: str | None = None
    """Without a schema, its digest alone: it was fitted to rows, and can quote them."""

    def __post_init__(self) -> None:
        for scale in (self.scales or {}).values():
            number("A scale's deviation", scale.deviation, above=0)

    @property
    def asks_for_scales(self) -> bool:
        return self.schema is not None and self.scales is None

    def description(self) -> dict[str, Any]:
        """For the coordinator to send."""
        return {_KEY: msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def within(cls, description: Mapping[str, Any]) -> "ExperimentOffer | None":
        """None if no experiment made the run, or if its coordinator is of an earlier release."""
        if _KEY not in description:
            return None
        try:
            text = msgspec.json.encode(description[_KEY])
            return decode_versioned(text, cls, "The run's description", FORMAT)
        except (msgspec.MsgspecError, TypeError) as error:
            raise InvalidInput(f"The run's description cannot be read: {error}.") from None


def digest_of(preprocessing: Preprocessing) -> str:
    """Of what the inputs and the label mean, whichever way a file spells or orders its columns."""
    inputs = preprocessing.inputs
    meaning = (inputs.features, inputs.label) if isinstance(inputs, Columns) else inputs
    # Two machines that fit the same rows may differ in the last bits.
    rounding = msgspec.json.Decoder(float_hook=lambda text: f"{float(text):.6g}")
    rounded = rounding.decode(msgspec.json.encode([meaning, preprocessing.target]))
    return hashlib.sha256(msgspec.json.encode(rounded)).hexdigest()
