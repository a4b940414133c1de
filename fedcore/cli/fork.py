"""`fedcore fork`: go on from a past round in a new run."""

import dataclasses
from pathlib import Path

from msgspec import structs

from fedcore import Federation
from fedcore.cli.options import add_past_run_flags, parser_for, past_experiment, with_flags
from fedcore.cli.run import conduct
from fedcore.errors import InvalidInput
from fedcore.harness import federation
from fedcore.harness.provenance import PREPROCESSING


def main(argv: list[str]) -> int:
    parser = parser_for("fork", "Go on from a past round in a new run. Flags change its settings.")
    add_past_run_flags(parser)
    add = parser.add_argument
    add("--at", type=int, required=True, metavar="N", help="the last round that the two share")
    add(
        "--without", nargs="+", default=[], metavar="CLIENT", help="these never answer from then on"
    )
    add("--run-dir", type=Path, metavar="DIR", help="the fork's (default: a new one under runs/)")
    parser.set_defaults(profile=False)
    arguments = parser.parse_intermixed_args(argv)
    before = past_experiment(arguments)
    parent = federation(before, run_dir=arguments.run)

    def forked(child: Federation) -> Federation:
        if (child.assets or {})[PREPROCESSING] != (parent.assets or {})[PREPROCESSING]:
            raise InvalidInput(
                "With these data settings or this seed, the rows would be encoded otherwise than "
                "the model has learnt them. Keep the parent's, and leave clients out by --without."
            )
        settings = {each.name: getattr(child, each.name) for each in dataclasses.fields(child)}
        return parent.fork(arguments.at, without=arguments.without, **settings)

    experiment = with_flags(structs.replace(before, storage=None, subscribers=[]), arguments)
    return conduct(arguments, argv, command="fork", experiment=experiment, adapt=forked)
