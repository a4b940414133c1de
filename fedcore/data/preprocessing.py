"""The fitted way from raw examples to a model's inputs, and from its outputs to labels."""

import msgspec


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    input_shape: tuple[int, ...]
    labels: tuple[str, ...]

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preprocessing":
        return msgspec.json.decode(text, type=cls)
