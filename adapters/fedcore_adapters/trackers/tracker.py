"""What all trackers share: turning a run's events into one point for each completed round."""

import os
import re
import time
from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import Any

import xxhash
from msgspec import Struct

from fedcore import events
from fedcore.errors import InvalidInput, MissingExtra
from fedcore.subscribers import Subscription

ELAPSED = "run/elapsed"
"""Every point has this value, and has it last."""

_COUNTED: dict[type[events.Event], str] = {
    events.UpdateAccepted: "run/accepted",
    events.UpdateRejected: "run/rejected",
    events.ClientFailed: "run/failed",
}
_KINDS: tuple[type[events.Event], ...] = (
    *_COUNTED,
    events.RunStarted,
    events.RunConfigured,
    events.SettingChanged,
    events.PrivacySpent,
    events.RoundCompleted,
    events.RunFinished,
)


class TrackedRound(Struct, frozen=True):
    """One round's point. It follows from the log alone, so a replay gives the very same one."""

    round: int
    time: float
    values: dict[str, float]
    """By names such as "test/loss", whose first part is never the user's."""


class Tracker(ABC):
    """The base of trackers. Every start replays the whole log to it, less abandoned attempts.

    A subclass thus keeps nothing between processes: it leaves out the points that it finds written
    already, and so fills in those that a crash or an outage lost.
    """

    def __init__(self) -> None:
        self._so_far: dict[str, float] = {}

    @property
    def subscription(self) -> Subscription:
        """The kinds of event that a tracker needs, from the run's first on."""
        return Subscription(self, _KINDS, replay=True)

    def __call__(self, event: events.Event) -> None:
        try:
            self._dispatch(event)
        except BaseException:
            self.close()  # A subscriber that raises is not called again.
            raise

    def close(self) -> None:  # noqa: B027
        """Close what the tracker has open. The end of a run does this."""

    @abstractmethod
    def _begin(self, first: events.RunStarted) -> None:
        """Called at the event of the run's first start, where the replay begins."""

    @abstractmethod
    def _write(self, point: TrackedRound) -> None: ...

    def _started(self, event: events.RunStarted) -> None:  # noqa: B027
        """Called for each start, the earlier ones too."""

    def _replanned(self, rounds: int | None) -> None:  # noqa: B027
        """Called when the host changes the run's length."""

    def _finished(self, event: events.RunFinished) -> None:
        self.close()

    def _dispatch(self, event: events.Event) -> None:
        match event:
            case events.ClientFailed() if event.split != "train":
                pass  # A failed test costs no update.
            case events.UpdateAccepted() | events.UpdateRejected() | events.ClientFailed():
                self._so_far[_COUNTED[type(event)]] += 1
                if isinstance(event, events.UpdateAccepted):
                    self._so_far["run/uploaded_bytes"] += event.bytes
            case events.SettingChanged():
                self._so_far[f"settings/{event.name}"] = event.value
            case events.PrivacySpent():
                self._so_far["privacy/epsilon"] = event.epsilon
            case events.RoundCompleted():
                self._write(self._point(event))
            case events.RunStarted():
                if event.seq == 1:
                    self.close()
                    self._so_far = dict.fromkeys([*_COUNTED.values(), "run/uploaded_bytes"], 0)
                    self._begin(event)
                self._started(event)
            case events.RunConfigured() if "rounds" in event.settings:
                self._replanned(event.settings["rounds"])
            case events.RunFinished():
                self._finished(event)

    def _point(self, event: events.RoundCompleted) -> TrackedRound:
        splits = event.metrics.items()
        values = {f"{split}/{name}": v for split, named in splits for name, v in named.items()}
        values |= {**self._so_far, ELAPSED: event.elapsed}
        return TrackedRound(event.round, event.time, {name: float(v) for name, v in values.items()})


def run_key(first: events.RunStarted) -> str:
    """Tells a run from all others, on any machine that resumes it: `20260131-094500-1f0c9a2e`."""
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(first.time))
    return f"{when}-{xxhash.xxh32_hexdigest(f'{first.time!r} {first.seed}'.encode())}"


def settings_of(first: events.RunStarted) -> dict[str, Any]:
    """The run's settings that no later start can change."""
    return {**first.strategy, "seed": first.seed}


def plain_name(name: str) -> str:
    """The name in letters that paths and strict trackers allow. No two names give the same."""
    plain = "/".join(re.sub(r"[^\w.\- ]|^\.|^$", "_", part) for part in name.split("/"))
    if plain == name and len(name) <= 250:
        return name
    return f"{plain[:200]}-{xxhash.xxh32_hexdigest(name.encode())}"


def check_label(setting: str, label: object) -> None:
    if label is not None and not (isinstance(label, str) and label):
        raise InvalidInput(f"{setting} must be some text, not {label!r}.")


def require(feature: str, module: str, **defaults: str) -> None:
    """Check for the library, and set those of its environment variables that the host has not."""
    if find_spec(module) is None:
        raise MissingExtra.of(feature, "trackers")
    for variable, value in defaults.items():
        os.environ.setdefault(variable, value)
