"""An experiment: a federation, and a sweep over it, described in plain values."""

import re
from collections.abc import Mapping
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import Struct

from fedcore.errors import InvalidInput
from fedcore.harness.arguments import call, located
from fedcore.harness.registry import PartSpec, PartSpecs
from fedcore.harness.toml import check_limits, read_toml
from fedcore.metrics import Direction, Split
from fedcore.settings.checks import number, whole_number
from fedcore.settings.run import RunSettings, checked_settings

HIDDEN = "(secret)"
_SECRET = re.compile(r"(^|[._])(key|tokens?|secret|password)$")


class Sweep(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What `fedcore bench` varies, and what it compares."""

    strategies: list[PartSpecs] = []
    grid: dict[str, Any] = {}
    """Dotted keys, each with a list of values; every combination is run."""
    cases: dict[str, dict[str, Any]] = {}
    """Named sets of changes to the experiment."""
    seeds: list[int] = []
    metric: str | None = None
    """None is the accuracy if there is one, and otherwise the loss."""
    direction: Direction | None = None
    split: Split = "test"
    target: float | None = None

    def __post_init__(self) -> None:
        for seed in self.seeds:
            whole_number("Each seed", seed, at_least=0)
        if len(set(self.seeds)) < len(self.seeds):
            raise InvalidInput(f"seeds is {self.seeds}. List each seed once.")
        if self.target is not None:
            number("target", self.target, at_most=1 if self.metric == "accuracy" else None)


_RunSettings: Any = msgspec.defstruct(
    "_RunSettings",
    [(each.name, cast(type, each.type), each.default) for each in fields(RunSettings)],
    frozen=True,
    kw_only=True,
)


class Experiment(_RunSettings, Struct, frozen=True, kw_only=True, omit_defaults=True):  # type: ignore[misc]
    """The fields are the keys of an experiment file, and most are `Federation`'s arguments."""

    name: str = ""
    folder: str = "."
    """Where relative paths start, and where modules are looked for."""
    data: dict[str, Any] = {}
    schema: str | None = None
    """A file that describes the sites' table, for `fedcore serve` to use in place of `data`."""
    model: PartSpec = "mlp"
    task: dict[str, Any] | str = {}
    config: dict[str, Any] = {}
    strategy: PartSpecs = "FedAvg"
    rounds: int = 20
    sampler: PartSpec | None = None
    stopping: PartSpecs = []
    schedules: PartSpecs = []
    compression: PartSpecs = []
    privacy: PartSpecs = []
    checkpointing: PartSpecs = []
    snapshots: PartSpecs = []
    merge: dict[str, str] = {}
    storage: str | None = None
    workers: int | None = None
    """Worker processes; None is one for each core, and 0 trains in this process."""
    executor: PartSpec | None = None
    device: str | None = None
    platform: PartSpec | None = None
    subscribers: PartSpecs = []
    sweep: Sweep = Sweep()

    def __post_init__(self) -> None:
        whole_number("rounds", self.rounds, at_least=1)
        if self.workers is not None:
            whole_number("workers", self.workers, at_least=0)
        checked_settings(self)

    @classmethod
    def read(cls, path: str | Path) -> "Experiment":
        """Read a TOML file."""
        path = Path(path)
        with located(str(path)):
            if not (written := read_toml(path)):
                raise InvalidInput("It sets nothing. Was it saved? For the defaults, name no file.")
            table = {"name": path.stem, **written}
            table["folder"] = str((path.parent / str(table.get("folder", "."))).absolute())
            return cls.of(table)

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> "Experiment":
        """Check plain values, as a file holds them."""
        check_limits(table)
        if "study" in table:
            raise InvalidInput(
                "[study] is for `fedcore study` and `fedcore serve`. A site needs no such file."
            )
        for key in ("clients", "label", "partition", "source"):
            if key in table:
                raise InvalidInput(f"The key {key!r} belongs under [data].")
        for key in ("lr", "epochs", "batch_size", "momentum", "weight_decay"):
            if key in table:
                raise InvalidInput(f"The key {key!r} belongs under [task].")
        for inner, key in product(("data", "task"), ("rounds", "cohort", "strategy", "model")):
            if isinstance(table.get(inner), dict) and key in table[inner]:
                raise InvalidInput(f"The key {key!r} belongs at the top, above [{inner}].")
        return call(cls, table)

    def table(self) -> dict[str, Any]:
        """The inverse of `of`."""
        table: dict[str, Any] = msgspec.to_builtins(self, enc_hook=str)
        return table

    def public(self) -> dict[str, Any]:
        """The table without its secrets, such as a privacy key, for run folders and reports."""
        table: dict[str, Any] = _without_secrets(self.table())
        return table

    def changed(self, changes: Mapping[str, Any]) -> "Experiment":
        """A copy with other values for dotted keys, such as `{"task.lr": 0.01}`."""
        table = {key: getattr(self, key) for key in ("model", "strategy")} | self.table()
        for key, value in flattened(changes).items():
            *parents, last = key.split(".")
            inner = table
            for parent in parents:
                found = inner.get(parent, {})
                inner[parent] = {"name": found} if isinstance(found, str) else found
                if not isinstance(inner := inner[parent], dict):
                    raise InvalidInput(f"{key} cannot be set, since {parent} is not one table.")
            inner[last] = value
        return self.of(table)


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys. A table with a `name` is one value: a whole part."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and value and "name" not in value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _without_secrets(value: Any) -> Any:
    if isinstance(value, str):
        # JSON cannot hold a byte of a path that is not UTF-8. As a pattern, "?" still finds it.
        value = value.encode(errors="replace").decode()
        return re.sub(r"(?<=://)[^/\s]+(?=@)", HIDDEN, value)  # A URL's user and password.
    if isinstance(value, dict):
        return {k: HIDDEN if _SECRET.search(k) else _without_secrets(v) for k, v in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value
