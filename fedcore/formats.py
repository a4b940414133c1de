"""What keeps stored and sent things readable: identifiers for classes, and versions for files."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import defstruct, json

from fedcore.errors import NewerFormat

__all__ = ["decode_versioned", "identifier", "identifier_of"]

C = TypeVar("C", bound=type)
T = TypeVar("T")


def identifier(name: str) -> Callable[[C], C]:
    """A class decorator: the name under which a stage, strategy or event is stored and sent.

    The class can then be renamed or moved. One without it goes by its own name.
    """

    def mark(kind: Any) -> Any:
        kind._identifier = name
        return kind

    return mark


def identifier_of(kind: type) -> str:
    """A subclass does not inherit its base's."""
    name: str = kind.__dict__.get("_identifier", kind.__name__)
    return name


def decode_versioned(
    text: bytes | str, kind: type[T], what: object, newest: int, key: str = "format"
) -> T:
    """Decode a JSON object, unless its `key` holds a version above `newest`."""
    head = json.decode(text, type=defstruct("Head", [(key, int)]))
    if (version := getattr(head, key)) > newest:
        raise NewerFormat(
            f"{what} has format {version}, and this release reads up to format {newest}. "
            "Upgrade fedcore to open it."
        )
    return json.decode(text, type=kind)
