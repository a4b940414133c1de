"""A Griffe extension that shows each name as its user calls it, rather than as its source has it.

The constructor of a msgspec `Struct` or a dataclass is generated, and a field's default may hide in
a call of `field`, so both are read from the imported class.
"""

import dataclasses
import inspect
import pkgutil
from typing import Any

import griffe
import msgspec

LABELS = {"async", "classmethod", "staticmethod"}
"""The labels that change how a name is called."""


class Signatures(griffe.Extension):
    def on_function(self, *, func: griffe.Function, **others: Any) -> None:
        func.labels &= LABELS

    def on_attribute(self, *, attr: griffe.Attribute, **others: Any) -> None:
        attr.labels = set()

    def on_class(self, *, cls: griffe.Class, **others: Any) -> None:
        generated = "__init__" not in cls.members or "dataclass" in cls.labels
        cls.labels = set()
        if generated:
            _add_constructor(cls)
            return
        for each in cls.members.values():
            if isinstance(each, griffe.Attribute) and each.labels == {"instance-attribute"}:
                each.value = None  # It is whatever `__init__` assigns, and no default.


def _add_constructor(cls: griffe.Class) -> None:
    if cls.name.startswith("_"):
        return
    real = pkgutil.resolve_name(cls.path)
    fields: tuple[Any, ...]
    if issubclass(real, msgspec.Struct):
        fields = msgspec.structs.fields(real)
    elif dataclasses.is_dataclass(real):
        fields = dataclasses.fields(real)
    else:
        return
    factories: dict[str, Any] = {each.name: each.default_factory for each in fields}
    parameters = griffe.Parameters(griffe.Parameter("self"))
    for name, each in inspect.signature(real).parameters.items():
        value = factories[name]() if callable(factories.get(name)) else each.default
        default = None if value is each.empty else _as_code(value)
        kind = griffe.ParameterKind[each.kind.name.lower()]
        parameters.add(griffe.Parameter(name, kind=kind, default=default))
        if isinstance(field := cls.members.get(name), griffe.Attribute):
            field.value = default
    cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _as_code(value: object) -> str:
    """A default as one would write it, or "..." if it is long or private."""
    text: str = getattr(value, "__name__", None) or repr(value)
    return "..." if text.startswith(("<", "_")) or len(text) > 40 else text
