"""`fedcore replay`: run a folder's rounds again, and compare them with its log."""

from contextlib import nullcontext

from fedcore.cli.options import add_past_run_flags, parser_for, past_experiment, with_flags
from fedcore.cli.streams import output_to_stderr
from fedcore.cli.text import json_line, printable
from fedcore.data.wording import counted
from fedcore.harness import federation

_DESCRIPTION = """
Run all of a folder's rounds again in memory, and name the first whose weights differ from the
log's. The exit status is then 1. The settings must be the run's own, so flags are only for data
that has moved, for the machine, and for what the run was given beside its experiment file.
"""
_EPILOG = "The JSON has the keys first_difference (a round, or null), cause and rounds."


def main(argv: list[str]) -> int:
    parser = parser_for("replay", _DESCRIPTION, _EPILOG)
    add_past_run_flags(parser)
    arguments = parser.parse_intermixed_args(argv)
    experiment = with_flags(past_experiment(arguments), arguments)
    with output_to_stderr() if arguments.json else nullcontext():
        found = federation(experiment, run_dir=arguments.run).replay()
    if arguments.json:
        facts = {"first_difference": found.first_difference, "cause": found.cause}
        print(json_line({**facts, "rounds": len(found.rounds)}))
    elif found.first_difference is None:
        rounds = counted(len(found.rounds), "round")
        print(f"The same weights as the log's, in {rounds}. {found.cause}".strip())
    else:
        print(printable(f"Round {found.first_difference} is the first to differ. {found.cause}"))
    return int(found.first_difference is not None)
