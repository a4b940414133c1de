"""A Griffe extension that shows how to call a msgspec `Struct` or a dataclass.

Their constructors are generated, and a field's default may hide in a call of `field`, so both are
read from the imported class rather than from its source.
"""

import dataclasses
import inspect
import pkgutil
from typing import Any

import griffe
import msgspec


class Signatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **others: Any) -> None:
        if cls.name.startswith("_") or (
            "__init__" in cls.members and "dataclass" not in cls.labels
        ):
            return
        real = pkgutil.resolve_name(cls.path)
        if not (issubclass(real, msgspec.Struct) or dataclasses.is_dataclass(real)):
            return
        parameters = griffe.Parameters(griffe.Parameter("self"))
        for name, each in inspect.signature(real).parameters.items():
            default = None if each.default is each.empty else repr(each.default)
            kind = griffe.ParameterKind[each.kind.name.lower()]
            parameters.add(griffe.Parameter(name, kind=kind, default=default))
            if name in cls.members:
                cls.members[name].value = default
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
