"""Digests of what a run was trained with, so that a later start can warn of what differs.

They cover the bytecode and numbers of the trainer, the tester and the user's functions that those
call; the model's layers and their `forward`; the settings and the first round's `config`; and the
tensors and arrays of up to 1,000 clients. A data set or a lazy mapping is never called, so it is
compared by its class and length at most. Under privacy, data is compared only by its class.

Only entries that both starts have are compared. One that depends on the release of Python or torch
has that in its key, after a "@", and so is not compared across releases.
"""

import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
import torch
import xxhash
from msgspec import Struct, structs
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedcore.clients import ClientData, ClientId, Roster
from fedcore.engine.run_config import RunConfig
from fedcore.ports.model import as_given
from fedcore.settings.run import MAY_CHANGE
from fedcore.settings.signatures import signature_of
from fedcore.tasks.optimizers import OptimizerSpec
from fedcore.weights import is_plain, raw_bytes
from fedcore.weights.modules import named_layers, unwrap
from fedcore.work.examples import length_of
from fedcore.work.failures import is_library

_PYTHON = f"python {sys.version_info.major}.{sys.version_info.minor}"
_MOST_CLIENTS = 1000
_MOST_BYTES = 64 << 20
"""Of a larger tensor, evenly spaced rows stand for all."""


def fingerprint(config: RunConfig) -> dict[str, str]:
    setup, task = config.setup, config.setup.task
    found = {"the task": type(task).__name__}
    if isinstance(task, Struct):
        found |= {f"the task's {k}": _shown(v) for k, v in structs.asdict(task).items()}
    own = {"trainer": type(task).train, "tester": type(task).test}
    for role, function in getattr(task, "functions", own).items():
        found[f"the {role}'s code@{_PYTHON}"] = _digest(*_code_of(function, set()))
        found |= {f"the {role}'s {name}": value for name, value in _numeric_defaults(function)}
    found["the model's class"] = type(as_given(unwrap(setup.model))).__name__
    layers = [layer for _, layer in named_layers(setup.model)]
    kinds = Counter(type(layer).__name__ for layer in layers)
    found["the model's layers"] = ", ".join(f"{n} {kind}" for kind, n in sorted(kinds.items()))
    found[f"the model's architecture@{_PYTHON}, torch {torch.__version__}"] = _digest(
        *(f"{type(layer).__name__} {_without_addresses(layer.extra_repr())}" for layer in layers),
        *(p for f in dict.fromkeys(type(x).forward for x in layers) for p in _code_of(f, set())),
    )
    found["config"] = _shown(dict(config.config(1)))
    found["the sampler"] = type(config.plan.sampler).__name__ if config.plan.sampler else "Uniform"
    found |= {k: _shown(v) for k, v in vars(config.settings).items() if k not in MAY_CHANGE}
    found["test_data"] = _digest(_DataDigest(values=setup.terms.client_metrics).of(setup.test_data))
    return found


def of_clients(
    config: RunConfig, roster: Roster, added: Mapping[ClientId, ClientData]
) -> dict[str, str]:
    """The entries that a host's commands change. `added` is the data that came with those."""
    some, given = roster[:: -(-len(roster) // _MOST_CLIENTS) or 1], config.setup.clients
    found = {"the number of clients": str(len(roster)), "the clients' names": _digest(*some)}
    if isinstance(given, dict):  # Any other mapping would load its data.
        data = _DataDigest(values=config.setup.terms.client_metrics)
        held = [added.get(name, given.get(name)) for name in some]
        whole = all(each is not None for each in held)  # A fork may leave a client's out.
        found["the clients' data"] = _digest(*map(data.of, held)) if whole else ""
    return found


def of_value(value: Any) -> str:
    return _digest(value if isinstance(value, str) else _shown(value))


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for key, value in now.items():
        if value and (earlier := before.get(key) or value) != value:
            name = key.partition("@")[0]
            yield name if value.startswith("#") else f"{name} ({value:.120}, not {earlier:.120})"


def _digest(*parts: object) -> str:
    return "#" + xxhash.xxh3_64_hexdigest("\0".join(map(str, parts)).encode(errors="replace"))


def _without_addresses(text: str) -> str:
    return re.sub(r"0x[0-9a-fA-F]+|, device=[^,)]*", "", text)


def _shown(value: Any, depth: int = 3) -> str:
    """Plain values as they are, and anything else by its name."""
    if value is None or isinstance(value, bool | int | float | np.generic):
        return str(value)
    if isinstance(value, str):  # It may be a secret, or a path that differs between machines.
        return "text"
    if isinstance(value, OptimizerSpec):
        groups = [{k: v for k, v in group.items() if k != "params"} for group in value.groups]
        return f"{value.kind.__name__}{_shown(groups)}"
    if isinstance(value, Mapping) and depth:
        items = sorted((str(k), _shown(v, depth - 1)) for k, v in islice(value.items(), 100))
        return "{" + ", ".join(f"{key}: {item}" for key, item in items) + "}"
    if isinstance(value, list | tuple) and depth:
        return "[" + ", ".join(_shown(item, depth - 1) for item in value[:100]) + "]"
    return str(getattr(value, "__name__", type(value).__name__))


def _numeric_defaults(function: Any) -> Iterator[tuple[str, str]]:
    """The code's digest covers these too, but cannot show a value such as a learning rate."""
    with suppress(TypeError, ValueError):  # Compiled code may have no signature.
        for name, parameter in signature_of(function).parameters.items():
            if type(parameter.default) in (int, float):
                yield name, str(parameter.default)


def _code_of(function: Any, seen: set[CodeType]) -> Iterator[object]:
    """A function's instructions and numbers, and those of the user's functions that it calls."""
    while isinstance(function, functools.partial):
        yield _shown([function.args, function.keywords])
        function = function.func
    if not inspect.isroutine(function) and callable(function):
        function = type(function).__call__
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or function.__code__ in seen:
        return
    if is_library(function.__code__.co_filename):
        return
    seen.add(function.__code__)
    yield _shown([function.__defaults__, function.__kwdefaults__])
    used: dict[str, Any] = {}
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        numbers = [each for each in code.co_consts if isinstance(each, int | float)]
        yield code.co_code.hex(), code.co_names, numbers
        used |= {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            used[name] = cell.cell_contents
    for name, value in used.items():
        if inspect.isfunction(value):
            yield from _code_of(value, seen)
        # Other variables are more often counters, clocks and switches than settings.
        elif type(value) is float and (name.isupper() or abs(value) <= 1):
            yield name, value


class _DataDigest:
    """It reads tensors and arrays, and never calls a data set, which may draw or download."""

    def __init__(self, *, values: bool) -> None:
        """Without `values`, as under differential privacy, the log tells nothing of any row."""
        self._values = values
        self._known: dict[int, str] = {}

    def of(self, data: Any) -> object:
        if not self._values:
            return type(data).__name__
        if isinstance(data, ClientData):
            return [self.of(rows) for rows in (data.train, data.val, data.test)], data.batch_size
        if isinstance(data, DataLoader):
            return self.of(data.dataset), data.batch_size, length_of(data)
        if isinstance(data, Subset):
            chosen = data.indices if isinstance(data.indices, Tensor) else np.asarray(data.indices)
            return self.of(data.dataset), _bytes_digest(chosen)
        if isinstance(data, TensorDataset):
            return self.of(data.tensors)
        if isinstance(data, tuple | list):
            return len(data), [self.of(each) for each in data[:: max(len(data) // 20, 1)]]
        if isinstance(data, Tensor | np.ndarray):
            if id(data) not in self._known:
                self._known[id(data)] = _bytes_digest(data)
            return self._known[id(data)]
        if type(data) is dict:
            return len(data), [self.of(each) for each in islice(data.values(), 20)]
        if hasattr(data, "iloc"):  # A DataFrame or a Series.
            columns = [each for _, each in data.items()] if data.ndim == 2 else [data]
            return sorted(_bytes_digest(np.asarray(each)) for each in columns)
        if hasattr(data, "tocsr"):
            return data.shape, _bytes_digest(data.tocsr().data)
        if isinstance(data, int | float):
            return _shown(data)
        return type(data).__name__, length_of(data)


def _bytes_digest(data: Any) -> str:
    if isinstance(data, Tensor) and not is_plain(data):
        return str(data.shape)
    rows = data[:: -(-data.nbytes // _MOST_BYTES)] if data.nbytes > _MOST_BYTES else data
    if isinstance(rows, Tensor):
        return xxhash.xxh3_64_hexdigest(raw_bytes(rows))
    return str(rows.shape) if rows.dtype.hasobject else xxhash.xxh3_64_hexdigest(rows.tobytes())
