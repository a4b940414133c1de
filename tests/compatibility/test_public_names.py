"""A program that was written against release 0.1.0 finds all that it uses."""

import json
import pkgutil

import pytest

from tests.compatibility import surface
from tests.compatibility.conftest import RELEASED

API = json.loads((RELEASED / "api.json").read_text())
FILLED_IN = {"fedcore.training:LocalSGD": {"lr": 0.1, "momentum": 0.0, "weight_decay": 0.0}}
"""Defaults that the signature no longer shows."""


def assert_accepts(now, released, where):
    """Every call that was valid still is, and means the same."""
    # An overloaded method of a protocol has no signature but typing's stand-in.
    if released is None or [each["name"] for each in released] == ["args", "kwds"]:
        return
    by_name = {each["name"]: each for each in now}
    may_default = {each["name"] for each in released if each["default"] == "required"}
    may_default |= FILLED_IN.get(where, {}).keys()
    released = [
        each | {"default": by_name[name]["default"]}
        if (name := each["name"]) in may_default
        else each
        for each in released
    ]
    assert [by_name.get(each["name"]) for each in released] == released, where
    positional = [each for each in released if each["kind"].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional, where
    assert "required" not in [each["default"] for each in now if each not in released], where


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in API["names"]}))
def test_names_and_arguments(module):
    for name, released in API["names"].items():
        if name.startswith(f"{module}:"):
            now = surface.describe(pkgutil.resolve_name(name))
            assert_accepts(now["parameters"], released["parameters"], name)
            for member, parameters in released["members"].items():
                assert_accepts(now["members"][member], parameters, f"{name}.{member}")


@pytest.mark.parametrize(("name", "defaults"), FILLED_IN.items())
def test_defaults_that_are_filled_in(name, defaults):
    made = pkgutil.resolve_name(name)()
    assert {key: getattr(made, key) for key in defaults} == defaults


def test_commands_and_flags():
    now = surface.flags()
    assert {name: sorted({*flags} & {*now[name]}) for name, flags in API["flags"].items()} == API[
        "flags"
    ]


def test_a_star_import_gives_the_released_names():
    exec("from fedcore import *", found := {})
    released = {name.partition(":")[2] for name in API["names"] if name.startswith("fedcore:")}
    assert released <= found.keys()
    assert not {"platform", "data"} & found.keys()
