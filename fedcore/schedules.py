"""Schedules that change a setting as a metric moves. Pass one, or a list, as `schedules=`.

Each change is logged as `SettingChanged`. For a fixed schedule, pass `config=` a function of the
round instead. Your own schedule needs only the method of
[`Schedule`][fedcore.ports.policy.Schedule].
"""

import math
from functools import partial
from typing import Literal

from msgspec import Struct, structs

from fedcore.errors import InvalidInput
from fedcore.metrics import Direction, Split, as_cost, check_split, direction_of
from fedcore.ports.policy import Settings
from fedcore.ports.store import EventStore
from fedcore.settings import checks

__all__ = ["Plateau"]


class _Watch(Struct, frozen=True):
    reference: float = math.inf
    bad: int = 0
    cooling: int = 0
    fired: int = 0


class Plateau(Struct, frozen=True):
    """Changes a setting each time that a metric stops improving.

    Rounds without the metric are passed over, and NaN is never an improvement. A setting that is a
    whole number, such as epochs, stays whole and at least 1. A cohort also stays between the quorum
    and the number of clients.
    """

    setting: str
    """A key of `config`, `"server_lr"` or `"cohort"`."""
    name: str = "loss"
    """The metric."""
    direction: Direction | None = None
    """`"lowest"` or `"highest"`. It may be left out only for `"loss"`."""
    split: Split = "test"
    factor: float | None = None
    """What each change multiplies the setting by. It is 0.5 if `add` is not given either."""
    add: float | None = None
    """What each change adds to the setting, instead of a `factor`."""
    minimum: float = -math.inf
    """A change takes the setting no lower than this."""
    maximum: float = math.inf
    """A change takes the setting no higher than this."""
    patience: int = 5
    """The setting changes when more than this many values in a row have not improved."""
    cooldown: int = 0
    """How many values to wait at the start and after each change."""
    threshold: float = 1e-4
    """A value must be better by more than this to count as an improvement."""
    compare: Literal["best", "previous"] = "best"
    """Whether a value must beat the best so far or only the one before it. `"previous"` never acts
    on a metric that goes up and down."""

    def __post_init__(self) -> None:
        direction_of(self.name, self.direction)
        check_split(self.split)
        checks.whole_number("patience", self.patience, at_least=0)
        checks.whole_number("cooldown", self.cooldown, at_least=0)
        checks.number("threshold", self.threshold, at_least=0)
        if self.factor is not None:
            checks.number("factor", self.factor, above=0)
        if self.add is not None:
            checks.number("add", self.add)
        if self.factor is not None and self.add is not None:
            raise InvalidInput("Plateau takes factor= or add=, not both. Remove one.")
        if not self.minimum <= self.maximum:
            raise InvalidInput("Plateau's minimum is above its maximum. Swap them.")
        if self.compare not in ("best", "previous"):
            raise InvalidInput(f'compare must be "best" or "previous", not {self.compare!r}.')

    def adjust(self, settings: Settings, round: int, store: EventStore) -> Settings:
        """The settings for `round`, after all the changes that the metric's history calls for."""
        start = _Watch(cooling=self.cooldown)
        after = partial(
            self._after, store.fold(self, self.name, self.split, start, self._step).fired
        )
        if self.setting in settings.config:
            config = {**settings.config, self.setting: after(settings.config[self.setting])}
            return structs.replace(settings, config=config)
        if self.setting == "server_lr":
            return structs.replace(settings, server_lr=after(settings.server_lr))
        if self.setting == "cohort":
            return structs.replace(settings, cohort=max(1, int(after(settings.cohort))))
        raise InvalidInput(
            f"Plateau cannot adjust {self.setting!r}: it is not a key of config, nor "
            f'"server_lr" or "cohort". Pass its first value as config={{{self.setting!r}: ...}}.'
        )

    def _step(self, watch: _Watch, round: int, value: float) -> _Watch:
        cost = as_cost(value, self.name, self.direction)
        improved = cost < watch.reference - self.threshold
        moves = improved or (self.compare == "previous" and not math.isnan(cost))
        reference, bad = cost if moves else watch.reference, 0 if improved else watch.bad + 1
        if watch.cooling:
            return _Watch(reference, 0, watch.cooling - 1, watch.fired)
        if bad > self.patience:
            return _Watch(reference, 0, self.cooldown, watch.fired + 1)
        return _Watch(reference, bad, 0, watch.fired)

    def _after(self, changes: int, start: float) -> float:
        """Every change goes the same way, so clamping once is the same as clamping each time."""
        checks.number(self.setting, start)
        if not changes:
            return start
        try:
            scale = (0.5 if self.factor is None else self.factor) ** changes
        except OverflowError:
            scale = math.inf
        value = start * scale if self.add is None else start + self.add * changes
        value = min(max(value, self.minimum), self.maximum)
        if isinstance(start, int):  # A count, such as epochs or a batch size, stays one.
            return max(round(min(value, 2**62)), min(start, 1))
        return value
