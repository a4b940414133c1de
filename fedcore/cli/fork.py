"""`fedcore fork`: go on from a past round in a new run."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any, cast

from msgspec import structs

from fedcore import Federation, open_run
from fedcore.cli.options import add_past_run_flags, parser_for, past_experiment, with_flags
from fedcore.cli.run import conduct
from fedcore.errors import InvalidInput
from fedcore.events import RunConfigured
from fedcore.harness import Experiment, federation
from fedcore.harness.provenance import PREPROCESSING

_DESCRIPTION = """
Start a new run from a past round of another. It keeps the parent's settings, and follows what the
parent's host commanded, except for the settings that flags give.
"""
_EPILOG = """
The output and the JSON are those of `fedcore run`, which also resumes a fork. For example:

  fedcore fork runs/a --at 5 --lr 0.01 --run-dir runs/b
"""
_INHERITED = (
    *("task", "model", "clients", "rounds", "cohort", "seed"),
    *("strategy", "sampler", "compression", "schedules"),
)


def main(argv: list[str]) -> int:
    parser = parser_for("fork", _DESCRIPTION, _EPILOG)
    add_past_run_flags(parser)
    add = parser.add_argument
    add("--at", type=int, required=True, metavar="N", help="the last round that the two share")
    add(
        "--without",
        nargs="+",
        default=[],
        metavar="CLIENT",
        help="clients that never answer after that round",
    )
    add(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="the fork's folder (default: a new one under runs/)",
    )
    parser.set_defaults(profile=False)
    arguments = parser.parse_intermixed_args(argv)
    before = past_experiment(arguments)
    parent = federation(before, run_dir=arguments.run)
    flagged = _flagged(arguments)
    experiment = with_flags(structs.replace(before, storage=None, subscribers=[]), arguments)
    experiment, moved = _over_commands(experiment, flagged, arguments.run)

    def forked(child: Federation) -> Federation:
        if (child.assets or {})[PREPROCESSING] != (parent.assets or {})[PREPROCESSING]:
            raise InvalidInput(
                "With these data settings or this seed, the rows would be encoded otherwise than "
                "the model has learnt them. Keep the parent's, and leave clients out by --without."
            )
        settings = _given(parent, child, flagged | moved)
        return parent.fork(arguments.at, without=arguments.without, **settings)

    return conduct(arguments, argv, command="fork", experiment=experiment, adapt=forked)


def _flagged(arguments: argparse.Namespace) -> set[str]:
    """The dotted keys that flags set, even to the values that they had."""
    keys = {key for key, value in vars(arguments).items() if value is not None}
    return keys | {assignment.partition("=")[0].strip() for assignment in arguments.set}


def _over_commands(
    experiment: Experiment, flagged: set[str], run_dir: Path
) -> tuple[Experiment, set[str]]:
    """Move a flag's task setting to `config` if the parent's host changed it there.

    A value in `config` wins over the task's, so the flag would otherwise have no effect.
    """
    with open_run(run_dir) as store:
        changed = {key for command in store.events(RunConfigured) for key in command.config}
    if not isinstance(task := experiment.task, dict):
        return experiment, set()
    moved = {key: task[key] for key in changed & task.keys() if f"task.{key}" in flagged}
    rest = {key: value for key, value in task.items() if key not in moved}
    experiment = structs.replace(experiment, task=rest, config=experiment.config | moved)
    return experiment, {f"config.{key}" for key in moved}


def _given(parent: Federation, child: Federation, flagged: set[str]) -> dict[str, Any]:
    """The settings to pass to `fork`.

    Inherited ones that no flag touches are left out, because a fork that is given a setting does
    not follow what its parent's host did to it.
    """
    touched = {key.partition(".")[0] for key in flagged}
    touched |= {"clients"} if touched & {"data", "seed"} else set()
    touched |= {"model"} if "seed" in touched else set()
    settings = {
        each.name: getattr(child, each.name)
        for each in dataclasses.fields(child)
        if each.name in touched or each.name not in _INHERITED
    }
    old, new = (cast(dict[str, Any], each.config) for each in (parent, child))
    settings["config"] = {
        key: value
        for key, value in new.items()
        if key not in old or old[key] != value or flagged & {"config", f"config.{key}"}
    }
    return settings
