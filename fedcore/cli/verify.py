"""`fedcore verify`: check a run folder against its digests."""

from pathlib import Path

from fedcore.cli.options import parser_for
from fedcore.cli.text import json_line, printable
from fedcore.data.wording import counted
from fedcore.stores import verify


def main(argv: list[str]) -> int:
    parser = parser_for("verify", "Check the log and every digest. Exit with 1 if any is damaged.")
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    verdict = verify(arguments.run_dir)
    if arguments.json:
        print(json_line(verdict))
    else:
        state = counted(len(verdict.problems), "problem") if verdict.problems else "all are whole"
        summary = f"Checked {counted(verdict.checked, 'part')} of {arguments.run_dir}: {state}."
        print(*map(printable, [*verdict.problems, summary]), sep="\n")
    return 1 if verdict.problems else 0
