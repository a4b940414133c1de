"""`fedcore verify`: check a run folder against its digests."""

from fedcore.cli.options import add_json_flag, add_run_dir, parser_for
from fedcore.cli.text import json_line, printable
from fedcore.data.wording import counted
from fedcore.stores import verify


def main(argv: list[str]) -> int:
    parser = parser_for(
        "verify",
        "Check a run folder's log and the digest of every file. Exit with 1 if any is damaged.",
        "The JSON has the keys checked, which counts the parts, and problems, a list of sentences.",
    )
    add_run_dir(parser)
    add_json_flag(parser)
    arguments = parser.parse_args(argv)
    verdict = verify(arguments.run_dir)
    if arguments.json:
        print(json_line(verdict))
    else:
        state = counted(len(verdict.problems), "problem") if verdict.problems else "all are whole"
        summary = f"Checked {counted(verdict.checked, 'part')} of {arguments.run_dir}: {state}."
        print(*map(printable, [*verdict.problems, summary]), sep="\n")
    return 1 if verdict.problems else 0
