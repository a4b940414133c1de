"""Sending the user's own functions, model and data to workers that this run started."""

import io
import linecache
import marshal
import os
import sys
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import cloudpickle
from msgspec import structs
from torch import nn
from torch.nn.utils import parametrize

from fedcore.errors import InvalidInput
from fedcore.ports.jobs import Broadcast
from fedcore.settings.signatures import signature_of
from fedcore.weights import torch_private
from fedcore.work import gradient_hooks
from fedcore.work.locks import ProcessLock

__all__ = ["dumps", "without_weights"]

_REGISTRY_LOCK = ProcessLock()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, which also sends by value the code of modules that a worker cannot import."""

    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self._seen: set[str] = set()
        self._by_value: list[ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and (name := obj.__module__) not in self._seen:
            self._seen.add(name)
            module = sys.modules.get(name)
            registered = name in cloudpickle.list_registry_pickle_by_value()
            if module is not None and not registered and not _importable(module):
                cloudpickle.register_pickle_by_value(module)
                self._by_value.append(module)
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name.
            on_disk = os.path.isfile(obj.co_filename)  # noqa: PTH113 - any text may stand there
            return _code, (
                marshal.dumps(obj),
                [] if on_disk else linecache.getlines(obj.co_filename),
            )
        if isinstance(obj, nn.Module) and parametrize.is_parametrized(obj):
            kind = parametrize.type_before_parametrizations(obj)
            state = cast(Any, kind).__getstate__(obj)
            return object.__new__, (kind,), state, None, None, torch_private.parametrize_again
        if isinstance(obj, nn.Parameter) and (hooks := gradient_hooks.travelling(obj)):
            return *obj.__reduce_ex__(5)[:2], hooks, None, None, gradient_hooks.register
        try:
            return super().reducer_override(obj)
        except NameError:  # Python 3.14 evaluates annotations when cloudpickle reads them.
            if not isinstance(obj, FunctionType):
                raise
            return super().reducer_override(_with_annotations_as_text(obj))

    def send(self, what: str, value: Any) -> None:
        with _REGISTRY_LOCK:
            try:
                self.dump(value)
            except Exception as error:
                raise InvalidInput(
                    f"{what} cannot be sent to a worker process: {error}. Open files, locks and "
                    "connections inside the function that uses them, or pass "
                    "executor=executors.InProcess()."
                ) from error
            finally:
                while self._by_value:
                    cloudpickle.unregister_pickle_by_value(self._by_value.pop())


def _with_annotations_as_text(function: FunctionType) -> FunctionType:
    code, defaults = function.__code__, function.__defaults__
    twin = FunctionType(code, function.__globals__, None, defaults, function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    signature = signature_of(function)
    found = {name: each.annotation for name, each in signature.parameters.items()}
    found["return"] = signature.return_annotation
    twin.__annotations__ = {k: text for k, text in found.items() if text is not signature.empty}
    return twin


def dumps(what: str, value: Any) -> bytes:
    """Pickle a value for a worker that this run started. If it cannot be, raise an `InvalidInput`
    that calls it `what`.
    """
    Pickler(file := io.BytesIO()).send(what, value)
    return file.getvalue()


def without_weights(broadcast: Broadcast) -> bytes:
    """Pickle all of a broadcast but its weights. It has to be a pickle, since the config may hold
    the user's own code.
    """
    return dumps("config", structs.replace(broadcast, weights={}))


def _code(dumped: bytes, lines: list[str]) -> CodeType:
    """`lines` are those of a notebook's cell, for tracebacks."""
    code: CodeType = marshal.loads(dumped)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _importable(module: ModuleType) -> bool:
    top = sys.modules.get(module.__name__.partition(".")[0])
    half_imported = getattr(getattr(module, "__spec__", None), "_initializing", False)
    if top is None or (half_imported and not hasattr(module, "__path__")):
        return False  # If importing it started this run, a worker that did so would start another.
    # cloudpickle has its own rule for `__main__`.
    return top.__name__ == "__main__" or _found(
        top.__name__, getattr(top, "__file__", None), tuple(sys.path)
    )


@lru_cache(maxsize=1024)
def _found(name: str, file: str | None, path: tuple[str, ...]) -> bool:
    """Whether importing the name afresh would give this file. `path` is the cache's key."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path)
    return any(spec and (file in (None, spec.origin) or spec.origin == "frozen") for spec in specs)
