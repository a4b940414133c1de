"""`fedcore export`: a run's model as safetensors."""

from fedcore.cli.options import add_json_flag, add_round_flag, add_run_dir, parser_for
from fedcore.cli.text import json_line, printable
from fedcore.harness import export

_DESCRIPTION = """
Write a run's model as safetensors, or a HuggingFace run's as a folder that its library loads. The
export of a `fedcore run` also holds the model's name, the preprocessing and the label names, for
`fedcore predict`.
"""
_EPILOG = """
The JSON has the keys path, round and complete. The last is false if the model has tensors that the
run does not hold, such as the clients' local ones.
"""


def main(argv: list[str]) -> int:
    parser = parser_for("export", _DESCRIPTION, _EPILOG)
    add_run_dir(parser)
    parser.add_argument(
        "destination",
        nargs="?",
        metavar="PATH",
        help="the file to write; a folder, or a path without a suffix, stands for "
        "model.safetensors in it (default: RUN_DIR)",
    )
    parser.add_argument("-o", "--out", "--output", metavar="PATH", help="the same, as a flag")
    add_round_flag(parser)
    add_json_flag(parser)
    arguments = parser.parse_intermixed_args(argv)  # So that PATH may follow a flag.
    done = export(arguments.run_dir, arguments.out or arguments.destination, round=arguments.round)
    if arguments.json:
        print(json_line({"path": str(done.path), "round": done.round, "complete": done.complete}))
        return 0
    misnamed = done.path.is_file() and done.path.suffix != ".safetensors"
    print(printable(f"Wrote round {done.round} to {done.path}{', as safetensors' * misnamed}"))
    if not done.complete and done.path.is_dir():
        print(
            "It lacks the clients' local layers, or state that training added to the model. In "
            "Python, the result's model and client_model() have those."
        )
    elif not done.complete:
        print("The model's frozen or local tensors are not in it, so load it with strict=False.")
    return 0
