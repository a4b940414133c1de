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
    """What a coordinator tells its sites of an experiment. It holds no row, path or secret."""

    format: int = FORMAT
    model: PartSpec
    strategy: str
    rounds: int
    """This and `strategy` are only for display. The run's protocol has the values that count."""
    privacy: list[str] = []
    """The names of the run's mechanisms."""
    schema: Schema | None = None
    scales: dict[str, ZScore] | None = None
    """With a schema, `None` asks the sites for the scales, and training is the next run."""
    preprocessing: str | None = None
    """Without a schema, the preprocessing's digest. The preprocessing itself is not sent, since it
    can quote the rows that it was fitted to."""

    def __post_init__(self) -> None:
        for scale in (self.scales or {}).values():
            number("A scale's deviation", scale.deviation, above=0)

    @property
    def asks_for_scales(self) -> bool:
        """Whether this run only pools the scales."""
        return self.schema is not None and self.scales is None

    def description(self) -> dict[str, Any]:
        """The offer in plain values, as a coordinator's `description`."""
        return {_KEY: msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def within(cls, description: Mapping[str, Any]) -> "ExperimentOffer | None":
        """The offer in a run's description, or `None` if it holds none, as in release 0.1.0."""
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
