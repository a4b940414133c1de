"""`fedcore events`: a run's log as JSON lines."""

import sys
import time
from pathlib import Path

from fedcore import events, open_run
from fedcore.cli.options import add_run_dir, parser_for
from fedcore.cli.text import json_line
from fedcore.harness.history import ending, has_started
from fedcore.settings.checks import did_you_mean
from fedcore.stores.paging import paged

_DESCRIPTION = """
Print a run's events, one JSON object a line, with the event's class under "kind". The events of
attempts that are already abandoned are left out.
"""
_EPILOG = """
--follow waits up to 10 seconds for the run to begin, and exits with 1 if the run's process dies.
For example:

  fedcore events runs/first -f --kind RoundCompleted | jq .metrics.test.accuracy
"""
_POLL_SECONDS = 0.1
_START_SECONDS = 10


def main(argv: list[str]) -> int:
    parser = parser_for("events", _DESCRIPTION, _EPILOG)
    add_run_dir(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    parser.add_argument(
        "--kind",
        action="append",
        metavar="NAME",
        help="print only this kind, such as RoundCompleted; may be repeated",
    )
    parser.add_argument(
        "--after", type=int, default=0, metavar="SEQ", help="print only the events after this seq"
    )
    arguments = parser.parse_args(argv)
    after, doubtful = arguments.after, set(arguments.kind or ()) - set(events.__all__)
    if arguments.follow:
        _await_start(arguments.run_dir)
    with open_run(arguments.run_dir) as store:
        while True:
            # Asked before reading, so that the events of the run's last moment are not missed.
            going = arguments.follow and store.has_writer()
            for event in paged(store, after=after):
                after = event.seq
                if not arguments.kind or events.kind_of(event) in arguments.kind:
                    print(json_line(events.as_dict(event)))
                    doubtful.discard(events.kind_of(event))
            sys.stdout.flush()
            while doubtful:
                _hint(doubtful.pop())
            if not going:
                break
            time.sleep(_POLL_SECONDS)
        if arguments.follow and ending(store) is None:
            print("fedcore: The run's process ended before the run did.", file=sys.stderr)
            return 1
    return 0


def _hint(kind: str) -> None:
    """An unknown kind is no error, since a host may publish kinds of its own."""
    if hint := did_you_mean(kind, events.__all__):
        print(f"fedcore: No event is a {kind!r}.{hint}", file=sys.stderr)


def _await_start(run_dir: Path) -> None:
    """A run that was launched together with its follower may still be loading its data."""
    deadline = time.monotonic() + _START_SECONDS
    while not has_started(run_dir) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
