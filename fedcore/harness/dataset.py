"""The `[data]` table of an experiment."""

import glob
import os
import re
from pathlib import Path
from typing import Any

import torch
import xxhash
from msgspec import Struct, structs
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data import FederatedData, load
from fedcore.errors import InvalidInput
from fedcore.harness.arguments import as_list, call, located, suggestion
from fedcore.harness.experiment import Experiment
from fedcore.harness.registry import build, is_reference, resolve
from fedcore.weights import raw_bytes


class _Selection(Struct, frozen=True, kw_only=True):
    """The keys that rearrange the loaded clients, for baselines and for personalization."""

    only: list[str] = []
    pooled: bool = False
    test_on_clients: bool = False


def load_data(experiment: Experiment) -> FederatedData:
    """Load the data that an experiment's `[data]` table describes."""
    folder, table = Path(experiment.folder), dict(experiment.data)
    with located("data" if experiment.name else ""):
        if "label" in table and "source" not in table:
            raise InvalidInput(
                "There is a label but no data. Name the files with --data or source."
            )
        own = {key: table.pop(key) for key in _Selection.__struct_fields__ if key in table}
        selection = call(_Selection, own)
        for key in table.keys() & {"source", "test"}:
            table[key] = source_of(table[key], folder)
        if "partition" in table:
            table["partition"] = build("partition", table["partition"], folder)
        data = call(load, table, {"seed": experiment.seed}, beside=_Selection.__struct_fields__)
        return _selected(data, selection)


def fingerprint(data: FederatedData) -> str:
    """A digest of who holds which rows, which is the same wherever the files lie."""
    digest = xxhash.xxh3_128()
    for name, client in sorted(data.clients.items()):
        digest.update(f"{name}\0".encode(errors="replace"))
        for tensor in (*client.train.tensors, *getattr(client.test, "tensors", ())):
            digest.update(raw_bytes(tensor))
    for tensor in getattr(data.test, "tensors", ()):
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def source_of(written: Any, folder: Path) -> Any:
    words = [str(word) if isinstance(word, Path) else word for word in as_list(written)]
    if not all(isinstance(word, str) for word in words):
        raise InvalidInput(f"{written!r} is not a path in quotes, or a list of them.")
    if len(words) == 1 and not os.path.lexists(folder / words[0]):
        if words[0].startswith("hf:"):
            local = folder / _expanded(words[0][3:])
            return f"hf:{local}" if local.is_dir() else words[0]
        if is_reference(words[0]):
            return resolve(words[0], folder)
    return [path for word in words for path in _paths(word, folder)]


def _paths(word: str, folder: Path) -> list[Path]:
    """What a shell would make of the word, unless a file has that very name."""
    if os.path.lexists(folder / word):
        return [folder / word]
    pattern = _expanded(word)
    matches = glob.glob(pattern, root_dir=folder)  # noqa: PTH207 - it may be absolute
    return [folder / match for match in sorted(matches) or [pattern]]


def _expanded(word: str) -> str:
    for name in re.findall(r"\$\{?(\w+)", word):
        if name not in os.environ:
            raise InvalidInput(f"{word} uses the environment variable {name}. Set it first.")
    return os.path.expanduser(os.path.expandvars(word))  # noqa: PTH111 - `Path` would raise


def _selected(data: FederatedData, selection: _Selection) -> FederatedData:
    clients, counts = dict(data.clients), dict(data.label_counts)
    for name in selection.only:
        if name not in clients:
            raise InvalidInput(f"only: there is no client {name!r}. {suggestion(name, clients)}")
    if selection.only:
        clients = {name: clients[name] for name in selection.only}
        counts = {name: counts[name] for name in selection.only}
    if selection.pooled:
        columns = zip(*(client.train.tensors for client in clients.values()), strict=True)
        clients = {"pooled": ClientData(train=TensorDataset(*map(torch.cat, columns)))}
        counts = {"pooled": tuple(map(sum, zip(*counts.values(), strict=True)))}
    if not selection.test_on_clients:
        return structs.replace(data, clients=clients, label_counts=counts)
    if not clients.keys() & data.client_tests.keys():
        raise InvalidInput("test_on_clients needs clients that files or a column name, unpooled.")
    clients = {n: structs.replace(c, test=data.client_tests.get(n)) for n, c in clients.items()}
    return structs.replace(data, clients=clients, label_counts=counts, test=None)
