"""Rules of the source that the check of its layers cannot express."""

import ast
import pkgutil
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from docs.hooks import WHOLLY_PUBLIC
from fedcore import executors, strategies
from fedcore.training import LocalSGD, mlp
from fedcore.weights import torch_private
from tests import small

ROOT = Path(__file__).parents[1]
CORE, ADAPTERS = (sorted((ROOT / name).rglob("*.py")) for name in ("fedcore", "adapters"))


def nodes(files, kind):
    for file in files:
        yield from ((file, n) for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, kind))


def is_public(module, name):
    found = pkgutil.resolve_name(module)
    if WHOLLY_PUBLIC.fullmatch(module) or name in getattr(found, "__all__", ()):
        return not name.startswith("_")
    inner = pkgutil.resolve_name(f"{module}.{name}")
    return bool(hasattr(inner, "__all__") or WHOLLY_PUBLIC.fullmatch(f"{module}.{name}"))


def test_adapters_import_only_public_names():
    imported = {
        (node.module, alias.name)
        for _, node in nodes(ADAPTERS, ast.ImportFrom)
        for alias in node.names
        if re.match(r"fedcore\b", node.module)
    }
    assert len(imported) > 50
    assert [each for each in imported if not is_public(*each)] == []


def test_a_class_name_means_one_thing():
    names = Counter(node.name.lstrip("_") for _, node in nodes(CORE + ADAPTERS, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_other_libraries_private_names_stand_in_one_module_each():
    files = [file for file in CORE + ADAPTERS if not file.stem.endswith("_private")]
    ours = {node.name for _, node in nodes(files, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = list(nodes(files, ast.Attribute))
    ours |= {node.attr for _, node in attributes if ast.unparse(node.value) in ("self", "cls")}
    documented = {"_identifier", "_exit", "_getframe", "_replace"}
    used = {(file.name, node.attr) for file, node in attributes if re.match("_[^_]", node.attr)}
    assert {each for each in used if each[1] not in ours | documented} == set()
    modules = (node.module for _, node in nodes(files, ast.ImportFrom))
    assert [module for module in modules if "._" in module] == []


@pytest.mark.parametrize(
    "lacking",
    ["READS_MODULES", "TRACKS_TENSORS", "SHARES_STORAGES", "SKIPS_OPTIMIZERS", "SKIPS_AUTOGRAD"],
)
def test_a_torch_without_a_private_name_gives_the_same_bytes(lacking, monkeypatch):
    with torch.random.fork_rng([]):
        dense = mlp([4], 2, hidden=[5])
    executor = executors.Processes(1) if lacking == "SHARES_STORAGES" else executors.InProcess()

    def digests():
        fast = small.federation(task=LocalSGD(), model=dense, executor=executor)
        return [each.run().weights_sha256 for each in (fast, small.federation(strategy=local))]

    local, before = strategies.FedBN(), getattr(torch_private, lacking)
    expected = digests()
    monkeypatch.setattr(torch_private, lacking, False)
    assert (before, digests()) == (True, expected)
