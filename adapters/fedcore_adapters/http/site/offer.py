"""What a site is told of a run before it joins, and what it brings to that run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs
from torch import nn

from fedcore.clients import ClientData, ClientId, as_client_data
from fedcore.errors import InvalidInput
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.tasks import bind
from fedcore_adapters.http.site.policy import SitePolicy


class RunOffer(Struct, frozen=True, kw_only=True):
    """A run that a site has not joined yet, as the `setup` of `join` gets it."""

    client: ClientId
    """The site's name."""
    description: dict[str, Any]
    """The coordinator's `description`. Nothing has checked it, so treat it as untrusted."""
    policy: SitePolicy
    """The `policy` that `join` was given."""


class SiteSetup(Struct, frozen=True, kw_only=True):
    """The arguments of `join` that may differ from run to run."""

    task: Task
    model: nn.Module
    data: ClientData
    policy: SitePolicy
    columns: Sequence[str] | None = None
    stages: Sequence[type[Stage]] = ()
    device: object = None
    own_config: Mapping[str, Any] = {}
    """What the task would use anyway. A coordinator that sets the same has changed nothing."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SiteSetup":
        if unknown := given.keys() - set(cls.__struct_fields__):
            known = ", ".join(cls.__struct_fields__)
            raise InvalidInput(f"setup= gave {min(unknown)!r}. It can give {known}.")
        if missing := [key for key in ("task", "model", "data") if given.get(key) is None]:
            raise InvalidInput(f"The site has no {missing[0]}. Pass it, or return it from setup=.")
        checked_policy(given["policy"])
        bound, data = bind(given["task"], given["model"]), as_client_data("data=", given["data"])
        own = cls(**{**given, "task": bound.task, "model": bound.model, "data": data})
        return structs.replace(own, columns=_columns(own))


def checked_policy(policy: object) -> SitePolicy:
    if not isinstance(policy, SitePolicy):
        raise InvalidInput(
            f"policy= is a {type(policy).__name__}. Pass SitePolicy(...), or for a file "
            "SitePolicy.from_toml(path)."
        )
    return policy


def refuse_budget(policy: SitePolicy) -> None:
    """For a site without a `state_dir`, whose budget would begin anew with each run."""
    if policy.privacy or any(each.epsilon for each in policy.require):
        raise InvalidInput("The policy has a privacy budget. Pass state_dir=, to keep its ledger.")


def _columns(own: SiteSetup) -> tuple[str, ...] | None:
    """Those that were named, or else those of every split, if each is a table that has some."""
    if own.columns is not None:
        return (own.columns,) if isinstance(own.columns, str) else tuple(map(str, own.columns))
    splits = [each for each in (own.data.train, own.data.val, own.data.test) if each is not None]
    tables = [each[0] if isinstance(each, tuple) and each else each for each in splits]  # (X, y)
    named: list[Any] = [getattr(each, "columns", None) for each in tables]
    if any(each is None for each in named):
        return None
    return tuple(dict.fromkeys(str(column) for each in named for column in each))


def _study_site(table: Any) -> Callable[[RunOffer], Mapping[str, Any]]:
    if isinstance(table, ClientData):
        raise InvalidInput("The site has no task and no model. Pass them, or a table for studies.")
    from fedcore.analytics import StudySite  # Slow to import, and only studies need it.

    return StudySite(table)


def setup_for_offers(
    setup: Callable[[RunOffer], Mapping[str, Any]] | None, given: Mapping[str, Any]
) -> Callable[[ClientId, dict[str, Any]], SiteSetup]:
    """`given` are the arguments of `join`, which what `setup` returns overrides."""
    if setup is None and given["task"] is given["model"] is None and given["data"] is not None:
        setup = _study_site(given["data"])
    if setup is None:
        fixed = SiteSetup.of(given)
        return lambda client, description: fixed

    def build(client: ClientId, description: dict[str, Any]) -> SiteSetup:
        own = setup(RunOffer(client=client, description=description, policy=given["policy"]))
        if not isinstance(own, Mapping):
            raise InvalidInput("setup= must return a dict with task, model and data.")
        return SiteSetup.of({**given, **own})

    return build
