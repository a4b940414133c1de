"""Checks on the settings that several jobs have."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from fedcore.analytics.consortium import Consortium
from fedcore.data.tables.cells import name_key
from fedcore.errors import InvalidInput
from fedcore.settings.checks import did_you_mean


def as_lists(job: Struct, *fields: str) -> None:
    """One value stands for a list of one, and a range, an array or an index for its items."""
    for field in fields:
        if (given := getattr(job, field)) is not None:
            given = given.tolist() if hasattr(given, "tolist") else given
            several = isinstance(given, Iterable) and not isinstance(given, str)
            structs.force_setattr(job, field, tuple(given) if several else (given,))


def check_columns(*names: Any) -> None:
    """Each column has one part in a job."""
    seen = set()
    for name in names:
        if not isinstance(name, str):
            raise InvalidInput(f'A column is named by text, such as "age" or "3", not {name!r}.')
        if name_key(name) in seen:
            raise InvalidInput(f"The column {name!r} is named twice. Give it one part in the job.")
        seen.add(name_key(name))


def check_among(setting: str, given: Iterable[Any], known: Iterable[str]) -> None:
    for value in given:
        if value not in (choices := list(known)):
            fix = did_you_mean(value, choices) or f" Use {', '.join(choices)}."
            raise InvalidInput(f"{setting} cannot be {value!r}.{fix}")


def shows_sites(by_site: bool | None, sites: Consortium) -> bool:
    """Under secure aggregation only if asked, since a site's own figures are not masked."""
    return len(sites.names) > 1 and not sites.masked if by_site is None else by_site


def given(*names: str | None) -> list[str]:
    return [name for name in names if name is not None]
