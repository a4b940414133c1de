"""A run's settings as flat text, from its `RunStarted` event and its experiment file."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, json

from fedcore import events
from fedcore.cli.plugins import describe

FOLLOW_THE_SEED = ("clients' data", "test data")
"""The seed may draw the partition, so these say something only between runs with one seed."""

_RENAMED = {"model's layers": "layers", "number of clients": "clients", "test_data": "test data"}
_OF_THE_TASK = re.compile(r"(?:task|trainer)'s (\w+)")
_READ_APART = {"data", "model", "task", "config", "strategy", "compression", "privacy", "seed"}
_INCIDENTAL = {"name", "folder", "rounds", "workers", "executor", "platform", "subscribers"}
_INCIDENTAL |= {"storage", "checkpointing", "snapshots"}
"""Keys of an experiment file that change no round's result."""
_RATES = ("lr", "learning_rate")


class LoggedSettings(Struct, frozen=True):
    values: dict[str, str]
    optional: frozenset[str]
    """The keys that a run has only if they were given, so that lacking one is a difference. Any
    other key that a run lacks does not apply to it, or is not in its log."""
    complete: bool
    """A run in memory logs too little to be told from another, as did release 0.1.0."""

    @classmethod
    def of(cls, started: events.RunStarted, assets: Mapping[str, bytes]) -> "LoggedSettings":
        experiment = json.decode(assets.get("experiment.json", b"{}")).get("experiment")
        logged = {key.removeprefix("the "): value for key, value in started.fingerprint.items()}
        config = dict(_entries(logged.pop("config", "{}")))
        task = {m[1]: logged.pop(key) for key in [*logged] if (m := _OF_THE_TASK.fullmatch(key))}
        parameters = started.layout.having("parameter", "local").values()
        values = dict(_algorithm(started.strategy)) | {
            "parameters": f"{sum(math.prod(spec.shape) for spec in parameters):,}",
            "clients": str(started.clients),
            "seed": str(started.seed),
            **{_RENAMED.get(key, key): value for key, value in logged.items() if value},
        }
        written: dict[str, str] = {}
        if experiment is not None:
            values["model"] = describe(experiment.get("model", "mlp"))
            written = {f"data.{k}": describe(v) for k, v in experiment.get("data", {}).items()}
            written.pop("data.clients", None)  # The log has their number.
            rest = sorted(experiment.keys() - _READ_APART - _INCIDENTAL)
            written |= {key: describe(experiment[key]) for key in rest}
            for known, table in (
                (task, experiment.get("task")),
                (config, experiment.get("config")),
            ):
                for key, value in table.items() if isinstance(table, dict) else ():
                    if known.get(key, "text") == "text":  # The log withholds a text's value.
                        known[key] = describe(value)
        # `config` overrules the task's field of the same name, so the two share their keys.
        keys = {key: f"config.{key}" if key in values else key for key in task | config}
        values |= {keys[key]: value for key, value in (task | config).items()} | written
        optional = frozenset([*written, *map(keys.__getitem__, config)])
        return cls(values, optional, bool(started.fingerprint) or experiment is not None)

    def number(self, key: str) -> float | None:
        try:
            return float(self.values[key])
        except (KeyError, ValueError):
            return None

    def rate_name(self, changed: Mapping[str, object]) -> str | None:
        """What this run calls its clients' learning rate."""
        known = (key for key in _RATES if key in changed or self.number(key) is not None)
        return next(known, None)


def _algorithm(strategy: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A stage's fields go by its name, since its place depends on the other stages."""
    stages = {key: name for key, name in strategy.items() if re.fullmatch(r"stages\.\d+", key)}
    joined = ", ".join(stages.values()) or "None"
    # Strategies that were combined have no name of their own.
    yield "strategy", joined if strategy["name"] == "Strategy" else strategy["name"]
    yield "stages", joined
    for key, value in strategy.items():
        if key != "name" and key not in stages:
            yield re.sub(r"^stages\.\d+", lambda place: stages[place[0]], key), str(value)


def _entries(shown: str) -> Iterator[tuple[str, str]]:
    """The outermost entries of a text such as "{betas: [0.9, 0.99], lr: 0.1}"."""
    entry = ""
    for part in shown[1:-1].split(", "):
        entry += f", {part}" if entry else part
        if entry and sum(map(entry.count, "[{")) == sum(map(entry.count, "]}")):
            key, _, value = entry.partition(": ")
            yield key, value
            entry = ""
