"""Parts by name: the built-in ones, those of entry points, and users' `module:function`.

A part is written as its name, or as a table of its `name` and its settings.
"""

import importlib
import pkgutil
import re
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

from fedcore.data import Partitioner
from fedcore.errors import InvalidInput
from fedcore.harness.arguments import call, located, suggestion
from fedcore.platform import GenericPlatform
from fedcore.training import LocalSGD, cnn, lenet, linear, mlp

PartSpec: TypeAlias = str | dict[str, Any]
PartSpecs: TypeAlias = PartSpec | list[PartSpec]


class _PartKind(NamedTuple):
    group: str
    """The entry-point group, under "fedcore."."""
    method: str | None = None
    """What tells a part of this kind from other things, if anything does."""


_KINDS = {
    "strategy": _PartKind("strategies"),
    "sampler": _PartKind("samplers", "sample"),
    "partition": _PartKind("partitioners"),
    "model": _PartKind("models"),
    "task": _PartKind("tasks", "train"),
    "stopping": _PartKind("stopping", "stopping"),
    "schedules": _PartKind("schedules", "adjust"),
    "checkpointing": _PartKind("checkpointing", "checkpointing"),
    "compression": _PartKind("compression", "send"),
    "privacy": _PartKind("privacy", "adapt"),
    "executor": _PartKind("executors", "open"),
    "platform": _PartKind("platforms", "consume_metrics"),
    "subscribers": _PartKind("subscribers"),
}


def build(kind: str, part: PartSpec, folder: Path, **offered: Any) -> Any:
    """Make one part. It gets those of the `offered` values that it has parameters for."""
    settings = {"name": part} if isinstance(part, str) else dict(part)
    with located(kind):
        name = settings.pop("name", None)
        if not isinstance(name, str):
            raise InvalidInput(f'Say which one with name = "...". {suggestion("", catalog(kind))}')
        maker = resolve(name, folder) if is_reference(name) else _find(kind, name)
    with located(f"{kind} {name}"):
        takes_events = kind == "subscribers" and is_reference(name) and not isinstance(maker, type)
        if not callable(maker) or (takes_events and not settings):
            return call(lambda: maker, settings)  # It is ready as it is, and takes no settings.
        settings = {key: _with_code(value, folder) for key, value in settings.items()}
        # The key `name` is taken, and what a policy calls so is the metric that it watches.
        spelled = {"name": "metric"} if kind in ("stopping", "schedules", "checkpointing") else {}
        made = call(maker, settings, offered, beside=["name"], spelled=spelled)
        if (method := _KINDS[kind].method) and not hasattr(made, method):
            raise InvalidInput(f"It gives a {type(made).__name__}, which has no {method} method.")
        return made


def catalog(kind: str) -> dict[str, Any]:
    """Every name of one kind of part."""
    installed = entry_points(group=f"fedcore.{_KINDS[kind].group}")
    return {point.name: point for point in installed} | _built_in(kind)


def is_reference(text: Any) -> bool:
    """Say whether a value is text of the form `module:function`."""
    pattern = r"(?!hf:)[^\W\d][\w.]*:[^\W\d][\w.]*"
    return isinstance(text, str) and re.fullmatch(pattern, text) is not None


def resolve(reference: str, folder: Path) -> Any:
    """Import what `module:function` names. The module may lie in `folder` or the working folder."""
    module, _, name = reference.partition(":")
    top = module.partition(".")[0]
    for place in (folder.resolve(), Path.cwd()):
        # It stays on the path, since the workers import the module again.
        if str(place) not in sys.path and (
            (place / top).is_dir() or (place / f"{top}.py").exists()
        ):
            sys.path.append(str(place))
    try:
        loaded = importlib.import_module(module)
    except ImportError as error:
        raise InvalidInput(
            f"{reference} cannot be imported: {error}. Install the module, "
            "or put it beside the experiment file."
        ) from error
    try:
        return pkgutil.resolve_name(reference)
    except AttributeError:
        public = (known for known in dir(loaded) if not known.startswith("_"))
        raise InvalidInput(f"{module} has no {name!r}. {suggestion(name, public)}") from None


def names_code(value: Any) -> bool:
    """Whether a `module:function` stands anywhere in these settings."""
    if isinstance(value, Mapping):
        return any(map(names_code, value.values()))
    return any(map(names_code, value)) if isinstance(value, list | tuple) else is_reference(value)


def describe(value: Any) -> str:
    """Parts and settings in short, such as `FedProx(mu=0.01) + EMA`."""
    if isinstance(value, list):
        parts = value and all(isinstance(item, str | dict) for item in value)
        return " + ".join(map(describe, value)) if parts else str(value)
    if not isinstance(value, dict):
        return str(value).rpartition(":")[2] if is_reference(value) else str(value)
    settings = ", ".join(f"{k}={describe(item)}" for k, item in value.items() if k != "name")
    return describe(value.get("name", "")) + (f"({settings})" if settings else "")


def _built_in(kind: str) -> dict[str, Any]:
    match kind:
        case "partition":
            splits = get_args(Partitioner)
            return {name: s for s in splits for name in (s.__struct_config__.tag, s.__name__)}
        case "model":
            return {model.__name__: model for model in (linear, mlp, cnn, lenet)}
        case "task":
            return {LocalSGD.__name__: LocalSGD}
        case "platform":
            return {"generic": GenericPlatform}
        case "subscribers":
            return {}
    # The rest are their module's own exports, so a new one needs no line here.
    group, method = _KINDS[kind]
    module = importlib.import_module(f"fedcore.{group}")
    exports = {name: getattr(module, name) for name in module.__all__}
    return {
        name: export
        for name, export in exports.items()
        if (method is None or hasattr(export, method)) and not name.endswith("Strategy")
    }


def _find(kind: str, name: str) -> Any:
    def plain(text: str) -> str:
        return re.sub(r"[-_\s]", "", text).lower()

    known = catalog(kind)
    for candidate, maker in known.items():
        if plain(candidate) == plain(name):
            # Not by its class: the importlib_metadata backport, once imported, brings its own.
            return maker if candidate in _built_in(kind) else maker.load()
    raise InvalidInput(
        f"{name!r} is not a known name. {suggestion(name, known) if known else ''} "
        'Name your own as "module:function".'
    )


def _with_code(value: Any, folder: Path) -> Any:
    """A setting, with the objects that its references name."""
    if isinstance(value, dict):
        return {key: _with_code(item, folder) for key, item in value.items()}
    return resolve(value, folder) if is_reference(value) else value
