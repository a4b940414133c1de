"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Self, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from fedcore import events
from fedcore.cli.text import figure, metrics_line, printable
from fedcore.errors import FedcoreWarning
from fedcore.work.failures import error_cause

_MAX_WARNINGS = 10
_SHOWN_ABOVE = ("client-failed", "update-rejected", "round-skipped", "subscriber-failed")
"""Warnings whose own events have a line each."""
_MAX_ROWS = 8
_SPARK_WIDTH = 40


class Lines:
    """A subscriber that prints a line for each round, and what went wrong."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._rounds = 0
        self._warnings: Counter[type] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._rounds = event.rounds or 0
                if event.round:
                    self.say(f"Resuming after round {event.round}.")
            case events.RoundCompleted():
                if event.skipped:
                    self._warn(event, f"the old model was kept: {event.skipped}")
                self._completed(event)
            case events.StateDamaged():
                self.say(
                    f"Warning: the state of round {event.round} is damaged, so recovery fell back "
                    f"to an earlier round. Nothing was deleted. {event.problem}"
                )
            case events.ClientFailed():
                who = "the central test" if event.client is None else f"client {event.client}"
                self._warn(event, f"{who} failed: {cause_line(event.error)}")
            case events.UpdateRejected():
                self._warn(event, f"the update of {event.client} was rejected: {event.reason}")
            case events.SubscriberFailed():
                self._warn(event, f"{event.subscriber} failed: {cause_line(event.error)}")
            case events.WarningRaised() if event.code not in _SHOWN_ABOVE:
                self.say(f"Warning: {event.message}")

    def say(self, line: str) -> None:
        with suppress(OSError):  # A closed pipe or terminal is no reason to lose the run.
            print(printable(line), file=self._file, flush=True)

    def _completed(self, event: events.RoundCompleted) -> None:
        number = f"{event.round:>{len(str(self._rounds))}}/{self._rounds}"
        self.say(f"round {number}  {metrics_line(event.metrics)}  ({event.elapsed:.1f} s)")

    def _warn(self, event: events.Event, problem: str) -> None:
        self._warnings[type(event)] += 1
        if self._warnings[type(event)] <= _MAX_WARNINGS:
            self.say(f"Warning: in round {event.round}, {problem}")
        if self._warnings[type(event)] == _MAX_WARNINGS:
            self.say("Further warnings of this kind are left to `fedcore show` and `events`.")


class Bar(Lines):
    """`Lines` for a terminal: a bar and a sparkline for each metric replace the rounds' lines."""

    def __init__(self, file: TextIO, console: Console) -> None:
        super().__init__(file)
        self._console = console
        self._progress = Progress(
            SpinnerColumn(finished_text=" "),
            "round",
            MofNCompleteColumn(),
            BarColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            "{task.description}",
            console=console,
        )
        self._task = self._progress.add_task("starting", total=None)
        self._cohort = self._answered = 0
        self._sparklines: dict[str, _Sparkline] = {}
        self._live = Live(self, console=console, refresh_per_second=8)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def __call__(self, event: events.Event) -> None:
        super().__call__(event)
        match event:
            case events.RunStarted():
                self._progress.reset(self._task, total=event.rounds, completed=event.round)
            case events.RoundStarted():
                self._cohort, self._answered = event.cohort, 0
            case events.UpdateAccepted() | events.UpdateRejected():
                self._answered += 1
                self._progress.update(self._task, description=self._clients())
            case events.RunFinished():
                self._progress.update(self._task, description="")

    def __rich__(self) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        for name, line in list(self._sparklines.items())[:_MAX_ROWS]:
            spark = "" if self._console.options.ascii_only else line.drawn()
            table.add_row(
                Text(f"  {printable(name)}", no_wrap=True),
                Text(figure(line.newest), "bold", justify="right"),
                Text(spark, "cyan", no_wrap=True),
            )
        return Group(self._progress, table)

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def _clients(self) -> str:
        return f"{self._answered:>{len(str(self._cohort))}}/{self._cohort} clients"

    def _completed(self, event: events.RoundCompleted) -> None:
        self._progress.update(self._task, completed=event.round)
        for split in ("test", "val", "train"):
            for name, value in event.metrics.get(split, {}).items():
                self._sparklines.setdefault(f"{split} {name}", _Sparkline()).add(value)


class _Sparkline:
    """A metric over the whole run, thinned to the width of its sparkline."""

    def __init__(self) -> None:
        self.newest = 0.0
        self._kept: list[float] = []
        self._seen = 0
        self._stride = 1

    def add(self, value: float) -> None:
        self.newest = value
        if self._seen % self._stride == 0 and math.isfinite(value):
            self._kept.append(value)
        self._seen += 1
        if len(self._kept) > _SPARK_WIDTH:
            self._kept, self._stride = self._kept[::2], self._stride * 2

    def drawn(self) -> str:
        kept = list(self._kept)  # The screen is drawn from another thread.
        low, high = min(kept, default=0.0), max(kept, default=0.0)
        return "".join("▁▂▃▄▅▆▇█"[round((v - low) / (high - low or 1) * 7)] for v in kept)


@contextmanager
def warnings_on_stderr() -> Iterator[None]:
    """Print the block's warnings after it, for a command that has no progress display."""
    with warnings.catch_warnings(record=True, action="always", category=FedcoreWarning) as raised:
        yield
    for each in raised:
        print(printable(f"Warning: {each.message}"), file=sys.stderr)


def warnings_left_to_the_display() -> AbstractContextManager[object]:
    """Keep Python from printing fedcore's warnings, which the command shows itself."""
    return warnings.catch_warnings(action="ignore", category=FedcoreWarning)


def display(file: TextIO) -> Lines:
    """A subscriber for one run, which is on the screen inside a `with` block."""
    console = Console(file=file)
    return Bar(file, console) if file.isatty() and not console.is_dumb_terminal else Lines(file)


def cause_line(text: str) -> str:
    """The cause of a logged error, as one short line."""
    return printable(error_cause(text))[:300]
