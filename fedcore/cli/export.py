"""`fedcore export`: a run's model as safetensors."""

from pathlib import Path

from fedcore.cli.options import parser_for, round_named
from fedcore.cli.text import json_line, printable
from fedcore.harness import export


def main(argv: list[str]) -> int:
    parser = parser_for("export", "Write a run's model as safetensors.")
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument(
        "destination", nargs="?", metavar="PATH", help="(default: RUN_DIR/model.safetensors)"
    )
    parser.add_argument("-o", "--out", "--output", metavar="PATH", help="the same, as a flag")
    parser.add_argument(
        "--round",
        type=round_named,
        default="last",
        help="last (the default), best, or a kept round",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    arguments = parser.parse_intermixed_args(argv)  # So that PATH may follow a flag.
    done = export(arguments.run_dir, arguments.out or arguments.destination, round=arguments.round)
    if arguments.json:
        print(json_line({"path": str(done.path), "round": done.round, "complete": done.complete}))
        return 0
    print(printable(f"Wrote round {done.round} to {done.path}"))
    if not done.complete:
        print("The model's frozen or local tensors are not in it, so load it with strict=False.")
    return 0
