"""A run as a steward is shown it, on joining and in a dry run."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from fedcore.ports.plan import ENDLESS
from fedcore.work import length_of
from fedcore_adapters.http.site.guard import PolicyGuard, plain_config
from fedcore_adapters.http.site.offer import SiteSetup

_NAMES_SHOWN = 8


@runtime_checkable
class DescribesItself(Protocol):
    """A task that computes figures. Its model and its metrics would tell a steward nothing."""

    @property
    def runs(self) -> str:
        """What it computes."""

    @property
    def sends(self) -> str:
        """All figures that leave the site."""


def summary_of(own: SiteSetup, guard: PolicyGuard, config: Mapping[str, Any]) -> dict[str, str]:
    if isinstance(own.task, DescribesItself):
        # Its own stages only carry the settings that it has just described.
        runs, sends, stages = [own.task.runs], [own.task.sends], guard.stages(without=own.stages)
    else:
        runs, sends, stages = [_training(own, guard)], _training_sends(guard), guard.stages()
    if stages:
        runs.append(f"with {', '.join(stages)}")
    if config:
        settings = (f"{key}={value}" for key, value in plain_config(config).items())
        runs.append(f"the coordinator sets {', '.join(settings)}")
    sends.append("the text of errors" if guard.shares_errors else "that a turn failed, but not why")
    return {
        "reads": _reads(own, guard),
        "runs": "; ".join(runs),
        "sends": "; ".join(sends),
        "privacy": _privacy(guard),
    }


def _reads(own: SiteSetup, guard: PolicyGuard) -> str:
    if length_of(own.data.train) == 0 and own.data.val is None and own.data.test is None:
        return "no rows"
    said = []
    for split in ("train", "val", "test"):
        if (rows := getattr(own.data, split)) is not None:
            unused = " (held back)" if getattr(guard.data, split) is None else ""
            count = length_of(rows)
            said.append(f"{'uncounted' if count is None else f'{count:,}'} {split} rows{unused}")
    columns = "" if own.columns is None else f", in the columns {', '.join(own.columns)}"
    return ", ".join(said) + columns


def _training(own: SiteSetup, guard: PolicyGuard) -> str:
    terms = guard.setup.terms
    rounds = (
        "until it is stopped"
        if terms.rounds == ENDLESS
        else f"for {_counted(terms.rounds, 'round')}"
    )
    return f"{type(own.task).__name__} on {type(own.model).__name__} {rounds}, seed {terms.seed}"


def _training_sends(guard: PolicyGuard) -> list[str]:
    terms = guard.setup.terms
    sent = terms.layout.having("parameter", "buffer", "counter")
    values = sum(spec.zeros("meta").numel() for spec in sent.values())
    names = ", ".join(list(sent)[:_NAMES_SHOWN]) + ", ..." * (len(sent) > _NAMES_SHOWN)
    update = "a noised update" if guard.noised else "an update"
    size = f"{_counted(values, 'value')} in {_counted(len(sent), 'tensor')}"
    said = [f"each turn, {update} of {size} ({names})"]
    if terms.also_federate:
        said.append(f"frozen tensors among them that match {', '.join(terms.also_federate)}")
    if terms.dynamic_state:
        said.append("any extra state or new buffer of the model")
    if terms.client_metrics:
        said.append("its count of rows, its training metrics and its progress")
        if guard.data.val is not None or guard.data.test is not None:
            said.append("its test results")
    return said


def _privacy(guard: PolicyGuard) -> str:
    said = [*map(_spent, guard.spent)] or ["no budget is kept here"]
    if (most := guard.policy.max_turns) is not None:
        said.append(f"{guard.turns_taken():,} of its {most:,} turns are taken")
    return "; ".join(said)


def _spent(account: Mapping[str, Any]) -> str:
    budget = "no limit" if account["budget"] is None else f"a budget of {account['budget']:g}"
    spent = f"epsilon {float(account['epsilon']):.3g} at delta {account['delta']:g}"
    return f"{account['name']} has spent {spent}, with {budget}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
