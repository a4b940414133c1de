"""`fedcore predict`: label new rows with an exported model, or with boosted trees."""

import warnings
from pathlib import Path
from typing import Any

from fedcore.cli.display import warnings_on_stderr
from fedcore.cli.options import parser_for
from fedcore.cli.text import json_line, printable
from fedcore.data.typed import read_text
from fedcore.errors import InvalidInput
from fedcore.formats import csv_text
from fedcore.harness import Predictor

Predictions = tuple[list[Any], list[dict[str, float]]]
"""For each row its label, and the probability of each class if that is wanted."""

_DESCRIPTION = """
Print a prediction for each row of a file, one a line: a class's name, or a number in the label's
own unit. Rows are read and encoded as the training data was.
"""
_EPILOG = """
In CSV, text that a spreadsheet would run as a formula gets an apostrophe before it.
"""


def main(argv: list[str]) -> int:
    parser = parser_for("predict", _DESCRIPTION, _EPILOG)
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add(
        "export",
        type=Path,
        metavar="MODEL",
        help="an export or its folder, or the model.json of boosted trees",
    )
    add(
        "rows",
        type=Path,
        metavar="FILE",
        help="a table, which need not have the label, an IDX or .npy file, or images",
    )
    add("--model", metavar="MODULE:FUNCTION", help="what builds the model, unless it is built in")
    add("--probabilities", action="store_true", help="add a column for each class, as CSV")
    add("--id", metavar="COLUMN", help="copy this column of FILE to the front, as CSV")
    one_of("--csv", action="store_true", help="print CSV with a header")
    one_of("--json", action="store_true", help="print one JSON list")
    arguments = parser.parse_args(argv)
    path, wanted, options = arguments.rows.expanduser(), arguments.probabilities, None
    with warnings_on_stderr():
        if arguments.export.suffix == ".json" and arguments.model is None:
            labels, probabilities = _of_trees(arguments.export, path, wanted)
        else:
            predictor = Predictor(arguments.export, arguments.model)
            labels, options = predictor.predict_file(path), predictor.table_options
            with warnings.catch_warnings(action="ignore"):  # The labels have had the same ones.
                probabilities = predictor.probabilities_file(path) if wanted else []
    records = [dict(each) if isinstance(each, dict) else {"prediction": each} for each in labels]
    for record, shares in zip(records, probabilities, strict=False):
        record |= {f"p({name})": share for name, share in shares.items()}
    if arguments.id is not None:
        name = f"input {arguments.id}" if arguments.id in records[0] else arguments.id
        names = read_text(path, arguments.id, table=options)
        records = [{name: each, **record} for each, record in zip(names, records, strict=True)]
    columns = wanted or arguments.id is not None
    if arguments.json:
        print(json_line(records if columns else labels))
    elif columns or arguments.csv or isinstance(labels[0], dict):
        print(csv_text(records), end="")
    else:
        print(*map(printable, labels), sep="\n")
    return 0


def _of_trees(model: Path, rows: Path, wanted: bool) -> Predictions:
    from fedcore.analytics import TreeEnsemble

    ensemble = TreeEnsemble.load(model)
    values = ensemble.predict(rows).tolist()
    if not (classes := ensemble.label.classes):
        if wanted:
            raise InvalidInput("These trees predict a number, which has no probabilities.")
        return values, []
    values = values if len(classes) > 2 else [(1 - share, share) for share in values]
    shares = [dict(zip(classes, row, strict=True)) for row in values]
    return [max(row, key=row.__getitem__) for row in shares], shares * wanted
