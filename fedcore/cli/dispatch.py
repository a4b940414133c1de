"""Choosing the subcommand, and turning how it ended into an exit status."""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version

from fedcore.cli.signals import interruptible, postponed_stops
from fedcore.cli.text import printable
from fedcore.errors import FedcoreError, InvalidInput
from fedcore.settings.checks import did_you_mean

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130

_BUILT_IN = (
    *("run", "bench", "show", "events", "export", "predict", "verify"),
    *("evaluate", "fork", "replay", "study"),
)
_SUMMARIES = {
    "run": "train on the embedded digits, on your data, or from an experiment file",
    "bench": "compare strategies, settings and seeds from an experiment file",
    "show": "a run's metrics, checkpoints, time and stragglers",
    "events": "a run's events as JSON lines",
    "export": "write a run's model as safetensors",
    "predict": "label new rows with an exported model",
    "verify": "check every digest in a run folder",
    "evaluate": "test a run's model, on its own test data or on other",
    "fork": "go on from a past round in a new run, with other settings",
    "replay": "run a folder's rounds again, and name the first that differs",
    "study": "Table 1, regression, survival or boosted trees across sites",
    "dashboard": "watch a run in a browser",
    "serve": "coordinate real sites over HTTP",
    "join": "train as one site of a served run",
    "audit": "print and verify a site's record of all that it sent",
    "credentials": "make the tokens and certificates of a served run",
}
_CLOSING = """
Start with `fedcore run`. Each command has --help. `python -m fedcore` is
the same program. In all JSON output, NaN and the infinities are null.

exit status:
      0  done
      1  the run failed, no round changed the model, a replay differs, or a
         folder is damaged
      2  bad input; the message names the cause and the fix
    130  stopped by Ctrl-C, SIGTERM or SIGUSR1; the run can be resumed"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run `fedcore` with these arguments, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")  # A client's name may be any text.
    try:
        with interruptible():
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
            return status
    except SystemExit as exit:  # argparse's way to end, after --help or a bad flag.
        if isinstance(exit.code, str):
            return _complain(exit.code, FAILED)
        return exit.code or DONE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except (FedcoreError, OSError) as error:
        return _complain(str(error), BAD_INPUT if isinstance(error, InvalidInput) else FAILED)


def _dispatch(argv: list[str]) -> int:
    # Only the chosen command is imported, so one with a missing extra costs the others nothing.
    commands = {name: f"fedcore.cli.{name}:main" for name in _BUILT_IN}
    for point in entry_points(group="fedcore.commands"):
        commands.setdefault(point.name, point.value)
    name, *rest = argv or ["--help"]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name == "--version":
        print(f"fedcore {version('fedcore')}")
    elif name in ("help", "-h", "--help"):
        print("usage: fedcore COMMAND [OPTIONS]\n\nFederated learning.\n")
        print(*(f"  {c:<13}{_SUMMARIES.get(c, '')}".rstrip() for c in commands), sep="\n")
        print(_CLOSING)
    elif name in commands:
        with postponed_stops():  # Interrupting a compiled module's import can abort the process.
            command = pkgutil.resolve_name(commands[name])
        return int(command(rest) or DONE)
    else:
        fix = did_you_mean(name, commands) or f" Use {', '.join(commands)}."
        raise InvalidInput(f"There is no command {name!r}.{fix}")
    return DONE


def _complain(message: str, status: int) -> int:
    lines = f"fedcore: {message}".rstrip().split("\n")
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    return status
