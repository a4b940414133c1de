"""Stages as names and settings. A site builds them from classes that it has: no code travels."""

from collections.abc import Iterable
from importlib import import_module

from msgspec import MsgspecError, msgpack

from fedcore.errors import InvalidInput
from fedcore.ports.stage import Stage, overrides
from fedcore_adapters.http.protocol import StageSpec

_CLIENT_HOOKS = ("answer", "training", "send", "testing")
_OWN_PACKAGES = (
    ["fedcore", "strategies"],
    ["fedcore", "privacy"],
    ["fedcore", "compression"],
    ["fedcore_adapters", "huggingface"],
)


def describe(stage: Stage) -> StageSpec | None:
    """None for a stage without a client half, whose fields are the server's own business."""
    if not any(overrides(stage, hook) for hook in _CLIENT_HOOKS):
        return None
    kind = type(stage)
    try:
        fields = msgpack.encode(stage)
        msgpack.decode(fields, type=kind)
    except (TypeError, NameError, OverflowError, MsgspecError) as error:
        raise InvalidInput(
            f"The stage {kind.__name__} cannot be described to sites: {error}. Give its fields "
            "plain values that match their annotations."
        ) from None
    return StageSpec(kind.__module__, kind.__name__, fields)


def rebuild(spec: StageSpec | None, offered: Iterable[type[Stage]]) -> Stage:
    if spec is None:
        return Stage()
    kind = _own_class(spec) or next((k for k in offered if k.__name__ == spec.name), None)
    if kind is None:
        raise InvalidInput(
            f"The run uses the stage {spec.name!r:.100} of {spec.module!r:.100}, which this "
            "site does not have. Pass its class in stages=[...], or upgrade fedcore."
        )
    try:
        return msgpack.decode(spec.fields, type=kind)
    except MsgspecError as error:
        raise InvalidInput(
            f"The run's settings for {spec.name} do not fit this site's class: {error}. "
            "Use the same release on both ends."
        ) from None


def _own_class(spec: StageSpec) -> type[Stage] | None:
    path = spec.module.split(".")
    if path[:2] not in _OWN_PACKAGES:
        return None
    if not all(part.isidentifier() and not part.startswith("__") for part in path):
        return None
    try:
        found = vars(import_module(spec.module)).get(spec.name)
    except ModuleNotFoundError:
        return None
    return found if isinstance(found, type) and issubclass(found, Stage) else None
