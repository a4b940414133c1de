"""What the reader chose to see, and the limits that keep each answer small."""

import re
from collections.abc import Iterable

from msgspec import Struct

ROWS = 50
"""Of each table."""


class View(Struct, frozen=True):
    """A zero means that no round is chosen."""

    first: int
    last: int
    round: int
    columns: int
    """How many rounds the timeline has room for."""
    match: str
    """Beyond the leading metrics, only those with this in their names are drawn."""
    client: str
    """Only clients with this in their names are listed."""
    show: list[str]
    """The rows of a comparison that are drawn."""

    def lists(self, client: object) -> bool:
        return self.client.lower() in str(client).lower()

    def draws(self, metric: str) -> bool:
        return self.match.lower() in metric.lower()


def clipped(value: object, limit: int = 200) -> str:
    """Both ends stay, since names and tracebacks may differ at either."""
    text = str(value)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def listed(names: Iterable[object], most: int = 3) -> str:
    everyone = list(names)
    rest = f" and {len(everyone) - most:,} more" if len(everyone) > most else ""
    return ", ".join(map(clipped, everyone[:most])) + rest


def in_natural_order(name: str) -> list[str]:
    """A sort key that puts seed2 before seed10, and lr-0.05 before lr-0.1."""
    parts = enumerate(re.split(r"(\d+(?:\.\d+)?)", name))
    return [f"{float(part):030.9f}" if place % 2 else part for place, part in parts]
