"""`fedcore evaluate`: test a run's model, without training."""

import dataclasses
from contextlib import nullcontext

from msgspec import structs

from fedcore import open_run
from fedcore.cli.display import warnings_left_to_the_display, warnings_on_stderr
from fedcore.cli.options import (
    add_past_run_flags,
    parser_for,
    past_experiment,
    round_named,
    with_flags,
)
from fedcore.cli.streams import output_to_stderr
from fedcore.cli.text import json_line, metrics_line, printable
from fedcore.data import Preprocessing
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, federation
from fedcore.harness.dataset import load_data
from fedcore.harness.exporting import chosen_round
from fedcore.harness.provenance import PREPROCESSING


def main(argv: list[str]) -> int:
    parser = parser_for("evaluate", "Test a run's model on its test data, or on that of --test.")
    add_past_run_flags(parser)
    parser.add_argument(
        "--round",
        type=round_named,
        default="last",
        help="last (the default), best, or a kept round",
    )
    arguments = parser.parse_intermixed_args(argv)
    before = past_experiment(arguments)
    # The stored preprocessing has these by name. A column's number may be another in a new table.
    kept = {key: value for key, value in before.data.items() if key not in ("label", "ignore")}
    experiment = with_flags(structs.replace(before, data=kept), arguments)
    if experiment.schema is not None:  # Its rows are at the sites, so only these are here.
        if "test" not in experiment.data:
            raise InvalidInput("The run's rows are at its sites. Name some to test on with --test.")
        alone = experiment.changed({"data.source": experiment.data["test"], "data.clients": 1})
        experiment = Experiment(
            **{
                key: getattr(alone, key)
                for key in ("folder", "data", "model", "task", "workers", "device")
            }
        )
    with open_run(arguments.run) as store:
        round, stored = chosen_round(store, arguments.round)
        weights, encoding = store.state_dict(stored), store.assets().get(PREPROCESSING)
    # New rows are encoded as the model's were, and not by what would fit them.
    fitted = {"preprocessing": Preprocessing.from_json(encoding.decode())} if encoding else {}
    with output_to_stderr() if arguments.json else nullcontext(), warnings_on_stderr():
        with warnings_left_to_the_display():  # They are among the notes.
            data = load_data(structs.replace(experiment, data=experiment.data | fitted))
        built = federation(structs.replace(experiment, storage=None, snapshots=[]), data)
        metrics = dataclasses.replace(built, run_dir=arguments.run).evaluate(weights)
    if arguments.json:
        print(json_line({"round": round, "metrics": metrics, "notes": data.notes}))
    else:
        line = f"Round {round}: {metrics_line(metrics, limit=20)}"
        print(*map(printable, (*dict.fromkeys(data.notes), line)), sep="\n")
    return 0
