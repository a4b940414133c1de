"""Stages as names and settings. A site builds them from classes that it has: no code travels."""

import pkgutil
from collections.abc import Iterable

from msgspec import MsgspecError, msgpack, structs

from fedcore.errors import InvalidInput
from fedcore.formats import identifier_of
from fedcore.ports.stage import Capability, Stage, capabilities_of
from fedcore_adapters.http.protocol import StageSpec

_BUILT_IN = {
    "Proximal": "fedcore.strategies.fedprox",
    "NormalizedSteps": "fedcore.strategies.fednova",
    "ControlVariates": "fedcore.strategies.scaffold",
    **dict.fromkeys(("NamedLayers", "BatchNorms", "LastLayers"), "fedcore.strategies.personal"),
    "OwnModel": "fedcore.strategies.ditto",
    "DynamicPenalty": "fedcore.strategies.feddyn",
    "LossWeights": "fedcore.strategies.qfedavg",
    "Half": "fedcore.compression.half",
    "Quantize": "fedcore.compression.quantize",
    "TopK": "fedcore.compression.topk",
    "Clip": "fedcore.privacy.clipping",
    "LocalNoise": "fedcore.privacy.local",
    "AccountedDPSGD": "fedcore.privacy.example.mechanism",
    "Masking": "fedcore.privacy.secure.mechanism",
    "FrozenA": "fedcore_adapters.huggingface.lora",
    "KeepOptimizer": "fedcore_adapters.huggingface.continuity",
    "LearningRateScope": "fedcore_adapters.huggingface.continuity",
}
"""Each built-in stage's `StageSpec.module`. These are fixed labels, wherever the classes lie."""

_PACKAGES = (
    *("fedcore.strategies", "fedcore.compression", "fedcore.privacy"),
    "fedcore_adapters.huggingface",
)


def describe(stage: Stage) -> StageSpec | None:
    """None for a stage without a client half, whose fields are the server's own business."""
    if not capabilities_of(stage) & Capability.CLIENT_HALF:
        return None
    kind, name = type(stage), identifier_of(type(stage))
    try:
        fields = msgpack.encode(stage)
        msgpack.decode(fields, type=kind)
    except (TypeError, NameError, OverflowError, MsgspecError) as error:
        raise InvalidInput(
            f"The stage {kind.__name__} cannot be described to sites: {error}. Give its fields "
            "plain values that match their annotations."
        ) from None
    essential = (
        field.encode_name
        for field in structs.fields(kind)
        if getattr(stage, field.name)
        != (field.default_factory() if callable(field.default_factory) else field.default)
    )
    module = _BUILT_IN[name] if _is_built_in(kind) else kind.__module__
    return StageSpec(module, name, fields, tuple(essential))


def rebuild(spec: StageSpec | None, offered: Iterable[type[Stage]]) -> Stage:
    if spec is None:
        return Stage()
    if _BUILT_IN.get(spec.name) == spec.module:
        for package in _PACKAGES:
            pkgutil.resolve_name(package)
        offered = filter(_is_built_in, _descendants(Stage))
    kind = next((each for each in offered if identifier_of(each) == spec.name), None)
    if kind is None:
        raise InvalidInput(
            f"The run uses the stage {spec.name!r:.100} of {spec.module!r:.100}, which this "
            "site does not have. Pass its class in stages=[...], or upgrade fedcore."
        )
    try:
        if unknown := set(spec.essential) - set(kind.__struct_encode_fields__):
            raise MsgspecError(f"it has no {min(unknown)!r:.100}")
        return msgpack.decode(spec.fields, type=kind)
    except MsgspecError as error:
        raise InvalidInput(
            f"The run's settings for {spec.name} do not fit this site's class: {error}. "
            "Use the same release on both ends."
        ) from None


def _is_built_in(kind: type[Stage]) -> bool:
    return kind.__module__.startswith(_PACKAGES)


def _descendants(kind: type[Stage]) -> list[type[Stage]]:
    return [kind, *(each for child in kind.__subclasses__() for each in _descendants(child))]
