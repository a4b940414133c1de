"""`fedcore predict`: label new rows with an exported model."""

from pathlib import Path

from fedcore.cli.options import parser_for
from fedcore.cli.text import json_line, printable
from fedcore.harness import Predictor


def main(argv: list[str]) -> int:
    parser = parser_for("predict", "Print a prediction for each row of a file, one a line.")
    parser.add_argument("export", type=Path, metavar="MODEL.safetensors")
    parser.add_argument("rows", type=Path, metavar="FILE", help="with the training data's columns")
    parser.add_argument("--model", metavar="MODULE:FUNCTION", help="if it is not a built-in one")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    arguments = parser.parse_args(argv)
    predictions = Predictor(arguments.export, arguments.model).predict_file(arguments.rows)
    for line in [json_line(predictions)] if arguments.json else map(printable, predictions):
        print(line)
    return 0
