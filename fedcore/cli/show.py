"""`fedcore show`: what a run did, and where its time went."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from fedcore import events, open_run
from fedcore.cli.display import cause_line
from fedcore.cli.options import parser_for
from fedcore.cli.outcome import Spent, Warned, best_line
from fedcore.cli.text import duration, figure, json_line, printable, size
from fedcore.data.wording import counted
from fedcore.errors import InvalidInput
from fedcore.harness.history import Best, best_checkpoint, ending, latest_metrics
from fedcore.harness.registry import describe
from fedcore.harness.timing import STRAGGLES_AT, Straggler, phases, stragglers
from fedcore.metrics import Metrics
from fedcore.stores.paging import paged

_MAX_LISTED = 12


class Problem(Struct, frozen=True):
    kind: str
    count: int
    round: int
    latest: str


class Overview(Struct, frozen=True, kw_only=True):
    status: str
    error: str | None
    rounds: int
    planned_rounds: int | None
    forked: events.RunForked | None
    clients: int
    seed: int
    strategy: dict[str, Any]
    seconds: float
    updates: int
    bytes: int
    privacy: Spent | None
    metrics: Metrics
    checkpoints: list[int]
    best: Best | None
    phases: dict[str, float]
    stragglers: list[Straggler]
    problems: list[Problem]
    warnings: list[Warned]


def main(argv: list[str]) -> int:
    parser = parser_for(
        "show",
        "Sum up a run: its metrics, checkpoints, warnings and problems, and where the time went. "
        "It reads any run folder, also one that a Python program made or is still writing.",
        f"A client is listed as a straggler if its median turn takes {STRAGGLES_AT} times as long "
        "as the median client's. A worker's first turn does not count, since it includes the "
        "worker's start.",
    )
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the run's folder")
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object")
    arguments = parser.parse_args(argv)
    overview = _overview(arguments.run_dir)
    if arguments.json:
        print(json_line(overview))
    else:
        print(*map(printable, _lines(overview, arguments.run_dir)), sep="\n")
    return 0


def _overview(run_dir: Path) -> Overview:
    with open_run(run_dir) as store:
        if (started := store.last(events.RunStarted)) is None:
            raise InvalidInput(
                f"The run in {run_dir} has not started, so there is nothing to show."
            )
        going, finished = store.has_writer(), ending(store)
        last = store.last(events.RoundCompleted)
        sent: Counter[str] = Counter()
        for update in paged(store, events.UpdateAccepted):
            sent.update(updates=1, bytes=update.bytes)
        problems = [
            Problem(kind.__name__, store.count(kind), event.round, _cause(event))
            for kind in _PROBLEMS
            if (event := store.last(kind)) is not None
        ]
        return Overview(
            status=finished.reason if finished else "running" if going else "killed",
            error=finished.error if finished else None,
            rounds=last.round if last else 0,
            planned_rounds=store.planned_rounds(),
            forked=store.last(events.RunForked),
            clients=started.clients,
            seed=started.seed,
            strategy=started.strategy,
            seconds=last.elapsed if last else 0.0,
            updates=sent["updates"],
            bytes=sent["bytes"],
            privacy=Spent.of(store),
            metrics=latest_metrics(store),
            checkpoints=store.checkpoints(),
            best=best_checkpoint(store, run_dir),
            phases=phases(store),
            stragglers=stragglers(store),
            problems=problems,
            warnings=Warned.among(store.warnings()),
        )


_PROBLEMS: dict[type[events.Event], str] = {
    events.ClientFailed: "error",
    events.UpdateRejected: "reason",
    events.StateDamaged: "problem",
    events.SubscriberFailed: "error",
}


def _cause(event: events.Event) -> str:
    who = getattr(event, "client", getattr(event, "subscriber", None))
    return ("" if who is None else f"{who}: ") + cause_line(getattr(event, _PROBLEMS[type(event)]))


def _lines(run: Overview, run_dir: Path) -> Iterator[str]:
    planned = f" of {run.planned_rounds}" if run.planned_rounds else ""
    yield f"{run_dir}: {run.status}, after round {run.rounds}{planned}"
    kept = ", ".join(map(str, run.checkpoints[-_MAX_LISTED:])) or "none"
    facts = [
        ("clients", f"{run.clients:,}"),
        ("seed", str(run.seed)),
        ("strategy", describe({k: v for k, v in run.strategy.items() if v is not None})),
        ("sent", f"{size(run.bytes)} in {counted(run.updates, 'update')}"),
        ("checkpoints", "..., " * (len(run.checkpoints) > _MAX_LISTED) + kept),
    ]
    if fork := run.forked:
        left_out = f", without {', '.join(map(str, fork.without))}" if fork.without else ""
        facts.append(("forked", f"after round {fork.round} of {fork.parent}{left_out}"))
    if run.best:
        facts.append(("best", best_line(run.best)))
    if run.privacy:
        facts.append(("privacy", str(run.privacy)))
    if run.error:
        facts.append(("error", cause_line(run.error)))
    yield from _columns(facts)
    yield from _section("Warnings", [(each.code, each.message) for each in run.warnings])

    yield from _section(
        "Latest metrics",
        [(f"{s} {k}", figure(v)) for s, named in run.metrics.items() for k, v in named.items()],
    )
    total = sum(run.phases.values()) or 1.0
    yield from _section(
        f"Where the time went ({duration(sum(run.phases.values()))} in all)",
        [
            (phase, f"{duration(s):>9}", f"{s / total:4.0%}", "#" * round(30 * s / total))
            for phase, s in run.phases.items()
        ],
    )
    slow = [
        (
            str(client.client),
            f"{duration(client.seconds)} a turn",
            f"{client.times_median:.1f}x the median",
            counted(client.examples, "example"),
            f"slowest in {client.slowest_in} of {counted(client.turns, 'round')}",
        )
        for client in run.stragglers
    ]
    none = [(f"none: no client takes {STRAGGLES_AT} times as long as the median",)]
    yield from _section("Stragglers", slow or none * bool(run.updates))
    yield from _section(
        "Problems",
        [(f"{p.count:,} x {p.kind}", f"last in round {p.round}", p.latest) for p in run.problems],
    )


def _section(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from ("", title, *_columns(rows))


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield f"  {'  '.join(map(str.ljust, row, widths))}".rstrip()
