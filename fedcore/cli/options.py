"""The flags that describe an experiment, and the experiment that they and a file make."""

import argparse
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn

from fedcore.errors import InvalidInput
from fedcore.harness.experiment import Experiment
from fedcore.harness.provenance import remembered, with_fast
from fedcore.harness.toml import parse_toml
from fedcore.settings.checks import did_you_mean
from fedcore.stores.store import checked_folder

_TABLES = "tables (each is worked out unless it is given)"
_MANY = {"nargs": "+", "action": "extend"}
_COLUMNS = {**_MANY, "metavar": "COLUMN"}
_FLAGS: dict[str, dict[str, tuple[str, dict[str, Any], str]]] = {
    # group, then flag: the experiment's key, argparse's settings, and the help
    "data (a column goes by its name, or by its number from 1)": {
        "--data": (
            "data.source",
            {**_MANY, "metavar": "PATH"},
            "tables or other data files, which are one client each, or a folder of them or of "
            "images (default: the embedded digits)",
        ),
        "--label": ("data.label", {"metavar": "COLUMN"}, "the column to predict"),
        "--labels": (
            "data.label",
            {"nargs": "+", "metavar": "COLUMN"},
            "several columns to predict",
        ),
        "--clients": (
            "data.clients",
            {"type": int},
            "how many clients to split the data into (default: 10, or one for each file)",
        ),
        "--partition": (
            "data.partition",
            {},
            "how to split it: iid, dirichlet, shards, quantity, column or file (default: iid, or "
            "file); give its settings as in --set data.partition.alpha=0.1",
        ),
        "--test": (
            "data.test",
            {**_MANY, "metavar": "PATH"},
            "the test set (default: the data's own, or else a fifth of the rows)",
        ),
        "--group": (
            "data.group",
            {"metavar": "COLUMN"},
            "keep the rows that share a value, such as a patient's, on one side of every split",
        ),
        "--ignore": ("data.ignore", _COLUMNS, "columns to leave out"),
        "--categorical": ("data.categorical", _COLUMNS, "columns to read as categories"),
        "--numeric": (
            "data.numeric",
            _COLUMNS,
            "columns to read as numbers, even if they look like identifiers",
        ),
        "--image-size": ("data.image_size", {"type": int}, "resize images to N x N"),
        "--task": (
            "data.task",
            {"choices": ["classification", "regression"], "metavar": None},
            "what the label is (default: inferred from its values)",
        ),
    },
    _TABLES: {
        "--separator": (
            "data.table.separator",
            {"metavar": "TEXT"},
            "the character between cells, or \\t",
        ),
        "--decimal": ("data.table.decimal", {"metavar": "TEXT"}, "the decimal mark: . or ,"),
        "--encoding": ("data.table.encoding", {}, "the text's encoding, such as cp1252"),
        "--header": (
            "data.table.header",
            {"metavar": "LINE"},
            "whether the columns have names: true, false, or the number of their line",
        ),
        "--sheet": ("data.table.sheet", {}, "a workbook's sheet, by name or by number from 1"),
        "--missing": (
            "data.table.missing",
            {**_MANY, "metavar": "VALUE"},
            "further values that mean missing, such as -9",
        ),
        "--dates": (
            "data.table.dates",
            {"metavar": "ORDER"},
            "how to read 01/02/2024: day-first or month-first",
        ),
    },
    "training": {
        "--model": ("model", {}, "linear, mlp (the default), cnn, lenet or module:function"),
        "--strategy": (
            "strategy",
            {},
            "such as FedAvg (the default), FedAdam, Median, or FedProx with --set strategy.mu=0.01",
        ),
        "--rounds": ("rounds", {"type": int}, "rounds to train in all (default: 20)"),
        "--cohort": ("cohort", {"type": int}, "clients in each round (default: all)"),
        "--lr": (
            "task.lr",
            {"type": float, "metavar": "RATE"},
            "the clients' learning rate (default: 0.1, or 0.01 for regression)",
        ),
        "--epochs": ("task.epochs", {"type": int}, "epochs in each client's turn (default: 1)"),
        "--batch-size": ("task.batch_size", {"type": int}, "rows in a batch (default: 10)"),
        "--seed": (
            "seed",
            {"type": int},
            "decides the split, the starting weights and the training (default: 0)",
        ),
        "--strict": (
            "strict",
            {"action": "store_const", "const": True, "metavar": None},
            "end the run at its first warning",
        ),
    },
    "privacy": {
        "--privacy": (
            "privacy",
            {},
            "ExampleDP, which protects each row; or LocalDP, CentralDP or SecureAggregation",
        ),
        "--epsilon": (
            "privacy.epsilon",
            {"type": float, "metavar": "X"},
            "the privacy budget's epsilon, such as 3",
        ),
        "--delta": ("privacy.delta", {"type": float, "metavar": "X"}, "its delta, such as 1e-5"),
        "--clip": (
            "privacy.clip",
            {"type": float, "metavar": "NORM"},
            "the norm that gradients or updates are clipped to, such as 1",
        ),
    },
    "machine": {
        "--workers": (
            "workers",
            {"type": int},
            "worker processes (default: one for each core); 0 trains in this process. The weights "
            "do not depend on it",
        ),
        "--executor": ("executor", {}, "where the workers run, such as ray or distributed"),
        "--device": ("device", {}, "the device to train on, such as cuda (default: cpu)"),
    },
}
FLAG_OF_KEY = {
    key: flag for flags in _FLAGS.values() for flag, (key, _, _) in reversed(flags.items())
}
"""Of two flags for one key, the first."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Name the mistake alone: a screenful of usage would bury it."""
        if unknown := re.match(r"unrecognized arguments:.*? (--[\w-]+)", message):
            flags = re.findall(r"--[\w-]+", self.format_usage())
            message = f"There is no option {unknown[1]}.{did_you_mean(unknown[1], flags)}"
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


class _Paragraphs(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        fill = super()._fill_text
        paragraphs = text.strip("\n").split("\n\n")
        return "\n\n".join(p if p.startswith(" ") else fill(p, width, indent) for p in paragraphs)


def parser_for(command: str, description: str, epilog: str = "") -> argparse.ArgumentParser:
    """Make the parser of `fedcore COMMAND`, which answers a mistyped flag with the nearest one.

    `--help` shows `description` above the flags and `epilog` below them. Their paragraphs are
    wrapped to the terminal, except an indented one, such as an example or a list of keys.
    """
    return _Parser(
        f"fedcore {command}",
        description=description,
        epilog=epilog or None,
        formatter_class=_Paragraphs,
        allow_abbrev=False,
    )


def add_run_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the run's folder")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_round_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--round",
        type=_round_named,
        default="last",
        help="whose weights to use: last (the default), best, or the number of a kept round",
    )


def add_experiment_flags(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    """Add the flags that set an experiment's keys, such as `--data`, `--lr` and `--set`.

    `without` names those that would have no effect on the command, which then refuses them.
    """
    for title in _FLAGS:
        _add_group(parser, title, without)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set any key of an experiment file, such as strategy.mu=0.01",
    )


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    _add_group(parser, _TABLES)


def table_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keys of `[data.table]` that the flags of `add_table_flags` gave."""
    values = {key: getattr(arguments, key) for key, _, _ in _FLAGS[_TABLES].values()}
    table = {key.rpartition(".")[2]: value for key, value in values.items() if value is not None}
    if "header" in table:
        table["header"] = _value(table["header"].lower())
    if table.get("separator") == r"\t":
        table["separator"] = "\t"
    return table


def _add_group(parser: argparse.ArgumentParser, title: str, without: Collection[str] = ()) -> None:
    group = parser.add_argument_group(title)
    for flag, (key, settings, text) in _FLAGS[title].items():
        if flag not in without:
            metavar = "N" if settings.get("type") is int else "NAME"
            group.add_argument(flag, dest=key, help=text, **{"metavar": metavar, **settings})


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `fedcore run`: an experiment file, `--run-dir` and all other flags."""
    parser.add_argument(
        "experiment",
        nargs="?",
        type=Path,
        metavar="EXPERIMENT.toml",
        help="settings in a file, which the flags override",
    )
    parser.add_argument(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="the run's folder (default: a new one under runs/); an existing run resumes",
    )
    add_json_flag(parser)
    parser.add_argument(
        "--profile",
        action="store_true",
        help="write a timeline for Perfetto to trace.json in the run folder, also when stopped",
    )
    add_experiment_flags(parser)


def experiment_of(arguments: argparse.Namespace) -> Experiment:
    """Give the experiment that the arguments of `add_run_flags` describe.

    The flags override the file, or without a file the settings that the run folder stores.
    """
    if arguments.experiment is not None:
        return with_flags(Experiment.read(arguments.experiment), arguments)
    run_dir = getattr(arguments, "run_dir", None)
    return with_flags((run_dir and remembered(run_dir)) or Experiment(), arguments)


def add_past_run_flags(parser: argparse.ArgumentParser, *, without: Collection[str] = ()) -> None:
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="the run's folder")
    parser.add_argument(
        "experiment",
        nargs="?",
        type=Path,
        metavar="EXPERIMENT.toml",
        help="the run's experiment file, needed only if it names code or holds a secret",
    )
    add_json_flag(parser)
    add_experiment_flags(parser, without=without)


def past_experiment(arguments: argparse.Namespace) -> Experiment:
    """The experiment of the run that the arguments of `add_past_run_flags` name."""
    checked_folder(arguments.run)
    if arguments.experiment is not None:
        return with_fast(Experiment.read(arguments.experiment), arguments.run, if_new=False)
    if (experiment := remembered(arguments.run)) is None:
        raise InvalidInput(
            f"{arguments.run} does not hold all its settings. Name its experiment file after it. "
            "If a Python program made the run, call that federation's method of this name."
        )
    return experiment


def _round_named(text: str) -> int | Literal["last", "best"]:
    if text.isdecimal():
        return int(text)
    if text in ("last", "best"):
        return "last" if text == "last" else "best"
    raise argparse.ArgumentTypeError(f"{text!r} is not last, best or a round's number")


def with_flags(experiment: Experiment, arguments: argparse.Namespace) -> Experiment:
    """Give a copy of the experiment with what the flags of `add_experiment_flags` set."""
    # Sorted, so that a part is named before its settings are given.
    changes = {
        key: value
        for key in sorted(FLAG_OF_KEY)
        if (value := getattr(arguments, key, None)) is not None
    }
    if Path(experiment.folder).resolve() != Path.cwd():  # Typed paths start where the user is.
        for key in changes.keys() & {"data.source", "data.test"}:
            changes[key] = [_from_here(word) for word in changes[key]]
    changes |= {f"data.table.{key}": value for key, value in table_options(arguments).items()}
    experiment = experiment.changed(changes)
    for key, value in assignments(arguments):
        experiment = experiment.changed({key: value})
    if (schema := getattr(arguments, "schema", None)) is not None:
        experiment = experiment.changed({"schema": str(schema.expanduser().absolute())})
    return experiment


def assignments(arguments: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """The key and the value of each --set."""
    for assignment in arguments.set:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InvalidInput(f"--set takes KEY=VALUE, such as task.lr=0.01, not {assignment!r}.")
        yield key.strip(), _value(text)


def _from_here(word: str) -> str:
    is_path = os.path.lexists(word) or not (":" in word or word.startswith(("~", "$")))
    return str(Path(word).absolute()) if is_path else word


def _value(text: str) -> Any:
    """A TOML value; a shell has usually taken the quotes off text."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
