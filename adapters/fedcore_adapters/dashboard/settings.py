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
_READ_APART = {"data", "model", "task", "config", "strategy", "compression", "privacy"}
_INCIDENTAL = {"name", "folder", "rounds", "workers", "executor", "platform", "subscribers"}
_INCIDENTAL |= {"storage", "checkpointing", "snapshots"}
"""Keys of an experiment file that change no round's result."""
_BEYOND_THE_FILE = re.compile("'s code@|clients' names")
_RATES = ("lr", "learning_rate")


class LoggedSettings(Struct, frozen=True):
    values: dict[str, str]
    optional: frozenset[str]
    """The keys that a run has only if they were given, so that lacking one is a difference. Any
    other key that a run lacks does not apply to it, or is not in its log."""
    identity: str
    """Runs that differ in their seed alone share it. It is empty if the log holds too little to
    tell, as in a run in memory or one of release 0.1.0 that no experiment made."""

    @classmethod
    def of(cls, started: events.RunStarted, assets: Mapping[str, bytes]) -> "LoggedSettings":
        made_by = json.decode(assets.get("experiment.json", b"{}")).get("experiment")
        experiment = {k: v for k, v in (made_by or {}).items() if k not in _INCIDENTAL}
        logged = {key.removeprefix("the "): value for key, value in started.fingerprint.items()}
        config = _completed(dict(_entries(logged.pop("config", "{}"))), experiment.get("config"))
        task = {m[1]: logged.pop(key) for key in [*logged] if (m := _OF_THE_TASK.fullmatch(key))}
        task = _completed(task, experiment.get("task"))
        parameters = started.layout.having("parameter", "local").values()
        values = dict(_algorithm(started.strategy)) | {
            "parameters": f"{sum(math.prod(spec.shape) for spec in parameters):,}",
            "clients": str(started.clients),
            "seed": str(started.seed),
            **{_RENAMED.get(key, key): value for key, value in logged.items() if value},
            **({"model": describe(experiment.get("model", "mlp"))} if made_by else {}),
        }
        data = {f"data.{k}": v for k, v in experiment.get("data", {}).items() if k != "clients"}
        written = {k: describe(v) for k, v in (data | experiment).items() if k not in _READ_APART}
        # `config` overrules the task's field of the same name, so the two share their keys.
        keys = {key: f"config.{key}" if key in values else key for key in task | config}
        values |= {keys[key]: value for key, value in (task | config).items()} | written
        optional = frozenset([*written, *map(keys.__getitem__, config)])
        if made_by:  # Much that is logged, even the model's size, may follow from the seed's data.
            shared = experiment | {k: v for k, v in values.items() if _BEYOND_THE_FILE.search(k)}
        else:
            shared = {k: v for k, v in values.items() if logged and k not in FOLLOW_THE_SEED}
        identity = repr(sorted(entry for entry in shared.items() if entry[0] != "seed"))
        return cls(values, optional, identity if shared else "")

    def number(self, key: str) -> float | None:
        try:
            return float(self.values[key])
        except (KeyError, ValueError):
            return None

    def rate_name(self, changed: Mapping[str, object]) -> str | None:
        """What this run calls its clients' learning rate."""
        known = (key for key in _RATES if key in changed or self.number(key) is not None)
        return next(known, None)


def _completed(logged: dict[str, str], table: object) -> dict[str, str]:
    """With the experiment's value for what the log lacks, or withholds because it is text."""
    given = table.items() if isinstance(table, dict) else ()
    return logged | {k: describe(v) for k, v in given if logged.get(k, "text") == "text"}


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
