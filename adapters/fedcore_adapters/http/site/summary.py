"""A run as a steward is shown it, on joining and in a dry run."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from fedcore.ports.plan import ENDLESS
from fedcore.work import length_of
from fedcore_adapters.http.site.guard import PolicyGuard, plain_config
from fedcore_adapters.http.site.offer import SiteSetup

_NAMES_SHOWN = 8


@runtime_checkable
class DescribesUpdate(Protocol):
    """A task whose update is no trained model."""

    @property
    def sends(self) -> str:
        """What it is instead, in a steward's words."""


def summary_of(own: SiteSetup, guard: PolicyGuard, config: Mapping[str, Any]) -> dict[str, str]:
    return {
        "reads": _reads(own, guard),
        "runs": _runs(own, guard, config),
        "sends": _sends(own, guard),
        "privacy": _privacy(guard),
    }


def _reads(own: SiteSetup, guard: PolicyGuard) -> str:
    said = []
    for split in ("train", "val", "test"):
        if (rows := getattr(own.data, split)) is not None:
            unused = " (held back)" if getattr(guard.data, split) is None else ""
            count = length_of(rows)
            said.append(f"{'uncounted' if count is None else f'{count:,}'} {split} rows{unused}")
    columns = "" if own.columns is None else f", in the columns {', '.join(own.columns)}"
    return ", ".join(said) + columns


def _runs(own: SiteSetup, guard: PolicyGuard, config: Mapping[str, Any]) -> str:
    terms = guard.setup.terms
    rounds = (
        "until it is stopped"
        if terms.rounds == ENDLESS
        else f"for {_counted(terms.rounds, 'round')}"
    )
    said = [f"{type(own.task).__name__} on {type(own.model).__name__} {rounds}, seed {terms.seed}"]
    said += [f"with {', '.join(stages)}"] if (stages := guard.stages()) else []
    said += [f"the coordinator sets {_settings(plain_config(config))}"] if config else []
    return "; ".join(said)


def _sends(own: SiteSetup, guard: PolicyGuard) -> str:
    terms = guard.setup.terms
    sent = terms.layout.having("parameter", "buffer", "counter")
    values = sum(spec.zeros("meta").numel() for spec in sent.values())
    names = ", ".join(list(sent)[:_NAMES_SHOWN]) + ", ..." * (len(sent) > _NAMES_SHOWN)
    update = "a noised update" if guard.noised else "an update"
    size = f"{_counted(values, 'value')} in {_counted(len(sent), 'tensor')}"
    said = [f"each turn, {update} of {size} ({names})"]
    if isinstance(own.task, DescribesUpdate):
        said[0] += f", which holds {own.task.sends}"
    if terms.also_federate:
        said.append(f"frozen tensors among them that match {', '.join(terms.also_federate)}")
    if terms.dynamic_state:
        said.append("any extra state or new buffer of the model")
    if terms.client_metrics:
        said.append("its count of rows, its training metrics and its progress")
        if guard.data.val is not None or guard.data.test is not None:
            said.append("its test results")
    said.append("the text of errors" if guard.shares_errors else "that a turn failed, but not why")
    return "; ".join(said)


def _privacy(guard: PolicyGuard) -> str:
    said = [*map(_spent, guard.spent())] or ["no budget is kept here"]
    if (most := guard.policy.max_turns) is not None:
        said.append(f"{guard.turns_taken():,} of its {most:,} turns are taken")
    return "; ".join(said)


def _spent(account: Mapping[str, Any]) -> str:
    budget = "no limit" if account["budget"] is None else f"a budget of {account['budget']:g}"
    spent = f"epsilon {float(account['epsilon']):.3g} at delta {account['delta']:g}"
    return f"{account['name']} has spent {spent}, with {budget}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _settings(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
