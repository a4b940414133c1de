"""Finding the hooks of a stage that the engine would never call."""

import difflib
import inspect
from collections.abc import Iterator

from fedcore.errors import InvalidInput
from fedcore.ports.jobs import Notice
from fedcore.ports.stage import CAPABILITY_OF_HOOK, Stage, capabilities_of, overrides

_HOOKS = {name: hook for name, hook in vars(Stage).items() if inspect.isfunction(hook)}


def refuse_undeclared(stage: Stage) -> None:
    for hook, capability in CAPABILITY_OF_HOOK.items():
        if overrides(stage, hook) and capability not in capabilities_of(stage):
            raise InvalidInput(
                f"{type(stage).__name__} has {hook}(), but does not declare it. "
                f"Add {capability} to its capabilities."
            )


def misspelt_hooks(stage: Stage) -> Iterator[Notice]:
    """One for each method that has a hook's arguments and nearly its name."""
    unused = [hook for hook in _HOOKS if not overrides(stage, hook)]
    for name, method in inspect.getmembers(type(stage), inspect.isfunction):
        if name in _HOOKS or name.startswith("_"):
            continue
        for hook in difflib.get_close_matches(name.lower(), unused, n=1, cutoff=0.74):
            if method.__code__.co_argcount == _HOOKS[hook].__code__.co_argcount:
                message = (
                    f"{type(stage).__name__}.{name}() is no hook, so fedcore never calls it. "
                    f"Rename it to {hook}, or start its name with an underscore if it is a helper."
                )
                yield Notice("misspelt-hook", message, f"{type(stage).__name__}.{name}")
