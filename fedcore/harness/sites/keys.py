"""Which end of a served run reads each setting, and what to say of one that it does not read.

A rule maps a dotted key to None if it takes effect, and otherwise to words that say why it does
not. It covers the keys below it, the longest match wins, and "" matches all.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from fedcore.errors import InvalidInput
from fedcore.harness.assembly import task_of
from fedcore.harness.experiment import Experiment, flattened
from fedcore.harness.registry import describe
from fedcore.harness.sites.coordinator import ServedData
from fedcore.harness.sites.rows import SITE_KEYS
from fedcore.harness.sites.tables import STUDY_KEYS
from fedcore.training import LocalSGD
from fedcore.training.local_sgd import CONFIG_KEYS

Rules: TypeAlias = Mapping[str, str | None]

_ONE_WORKER = "No effect above 1, since there is work for one process"


def coordinator_rules(experiment: Experiment, served: ServedData) -> Rules:
    """Which settings have no effect at a coordinator, and why, for `without_effect`."""
    rules: dict[str, str | None] = {"": None, "sweep": "No effect without --sweep"}
    rules |= {"task": "No effect at the sites, which each have a task of their own"}
    if isinstance(task_of(experiment, served.data), LocalSGD):
        rules |= _taking_effect("task", CONFIG_KEYS)
    if (schema := served.schema) is not None:
        unread: tuple[str, ...] = ("data", "workers", "executor", "device")
        rules |= dict.fromkeys(unread, "No effect here, since with a schema only sites have rows")
        return rules | (
            {"data.label": None} if experiment.data.get("label") == schema.label else {}
        )
    unread = ("data.clients", "data.only", "data.pooled", "data.columns")
    if "column" not in describe(experiment.data.get("partition")):  # That one is no input then.
        unread += ("data.partition",)
    rules |= dict.fromkeys((*unread, "executor"), "No effect here, since the clients are the sites")
    return rules | {"workers": _ONE_WORKER if (experiment.workers or 0) > 1 else None}


def site_rules(experiment: Experiment, *, rehearsal: bool) -> Rules:
    """Which settings have no effect at a site that trains, and why, for `without_effect`."""
    own = ("name", "folder", "schema", "model", "task", "seed", "privacy", "strict")
    rules: dict[str, str | None] = {"": "No effect here, since the coordinator sets the run"}
    rules |= dict.fromkeys((*own, "device", "threads", "flag"))
    rules |= {"workers": _ONE_WORKER if (experiment.workers or 0) > 1 else None}
    rules |= {"flag.evaluate": "No effect in training, since it is for a study"}
    if rehearsal:
        return rules | {"data": None, "data.columns": "No effect in a rehearsal"}
    rules |= {"flag.client": "No effect, since all these rows are this site's own"}
    rules |= {"data": "No effect here, since the rows are this site's own, encoded as the run's"}
    return rules | _taking_effect("data", SITE_KEYS)


def study_rules(*, pinned: bool) -> Rules:
    """Which settings have no effect at a site that answers a study, and why, for `without_effect`.

    Only a site that is `pinned` to its own schema or preprocessing has a label to name.
    """
    reason = "No effect in a study"
    own = ("name", "folder", "schema", "privacy", "strict", "threads", "workers", "flag")
    rules = {"": reason, **dict.fromkeys(own), **_taking_effect("data", STUDY_KEYS)}
    return rules | dict.fromkeys(
        ("flag.save", "flag.client", *["data.label"] * (not pinned)), reason
    )


def check_sweep(experiment: Experiment, rules: Rules) -> None:
    """Refuse a sweep over a setting that the sites choose, since its runs would not differ."""
    fixed = {**rules, **dict.fromkeys(("data", "data.label", "schema"), "")}
    for changes in (experiment.sweep.grid, *experiment.sweep.cases.values()):
        for key in flattened(changes):
            if _reason_against(key, fixed) is not None:
                raise InvalidInput(f"sweep: {key} is each site's to set, so it cannot be varied.")


def without_effect(given: Mapping[str, str], rules: Rules) -> list[str]:
    """Sentences that name the settings that have no effect, one for each reason.

    `given` maps each key that was set to how it was written, such as a flag.
    """
    found = defaultdict(list)
    for key, written in given.items():
        if (reason := _reason_against(key, rules)) is not None:
            found[reason].append(written)
    return [f"{reason}: {', '.join(names)}." for reason, names in found.items()]


def _reason_against(key: str, rules: Rules) -> str | None:
    while key not in rules:
        key = key.rpartition(".")[0]
    return rules[key]


def _taking_effect(table: str, keys: Iterable[str]) -> dict[str, None]:
    return {f"{table}.{key}": None for key in keys}
