"""`fedcore evaluate`: test a run's model, without training."""

import dataclasses
from contextlib import nullcontext

from msgspec import structs

from fedcore import open_run
from fedcore.cli.display import warnings_left_to_the_display, warnings_on_stderr
from fedcore.cli.options import (
    add_past_run_flags,
    add_round_flag,
    parser_for,
    past_experiment,
    with_flags,
)
from fedcore.cli.streams import output_to_stderr
from fedcore.cli.text import json_line, metrics_line, printable
from fedcore.data import Preprocessing
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, federation
from fedcore.harness.dataset import fingerprint, load_data
from fedcore.harness.exporting import chosen_round
from fedcore.harness.provenance import PREPROCESSING, Provenance

_DESCRIPTION = """
Test a kept round of a run without training, on the run's own test rows or on those of --test. New
rows are encoded as the model's were. The run's data is read too, so name it with --data if it has
moved.
"""
_EPILOG = "The JSON has the keys round, metrics (by split and then by name) and notes."
_OTHER_SPLIT = (
    "The data or its split is not the run's own, so the model may have trained on these test rows. "
    "They are only a share of the data: to test on all rows of a file, name it with --test."
)


def main(argv: list[str]) -> int:
    parser = parser_for("evaluate", _DESCRIPTION, _EPILOG)
    add_past_run_flags(parser, without=["--rounds", "--cohort", "--lr", "--epochs"])
    add_round_flag(parser)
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
        weights, assets = store.state_dict(stored), store.assets()
    encoding, begun = assets.get(PREPROCESSING), Provenance.among(assets)
    # New rows are encoded as the model's were, and not by what would fit them.
    fitted = {"preprocessing": Preprocessing.from_json(encoding.decode())} if encoding else {}
    with output_to_stderr() if arguments.json else nullcontext(), warnings_on_stderr():
        with warnings_left_to_the_display():  # They are among the notes.
            data = load_data(structs.replace(experiment, data=experiment.data | fitted))
        built = federation(structs.replace(experiment, storage=None, snapshots=[]), data)
        metrics = dataclasses.replace(built, run_dir=arguments.run).evaluate(weights)
    notes = list(dict.fromkeys(data.notes))
    if begun and "test" not in experiment.data and fingerprint(data) != begun.data:
        notes.append(_OTHER_SPLIT)
    if arguments.json:
        print(json_line({"round": round, "metrics": metrics, "notes": notes}))
    else:
        line = f"Round {round}: {metrics_line(metrics, limit=20)}"
        print(*map(printable, (*notes, line)), sep="\n")
    return 0
