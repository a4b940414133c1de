"""`fedcore bench`: run an experiment's sweep and write its report."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedcore.cli.display import display, warnings_left_to_the_display
from fedcore.cli.options import add_experiment_flags, parser_for, with_flags
from fedcore.cli.streams import output_to_stderr
from fedcore.cli.text import json_line, last_line, printable
from fedcore.harness import Experiment, bench
from fedcore.harness.arguments import located


def main(argv: list[str]) -> int:
    parser = parser_for("bench", "Compare strategies x settings x seeds. Run it again to resume.")
    parser.add_argument("experiment", type=Path, metavar="EXPERIMENT.toml")
    parser.add_argument(
        "--out", "--run-dir", type=Path, metavar="DIR", help="(default: runs/NAME-bench)"
    )
    parser.add_argument("--json", action="store_true", help="print results.json, not the table")
    parser.add_argument("--no-plots", action="store_true", help="do without matplotlib")
    add_experiment_flags(parser)
    arguments = parser.parse_args(argv)
    experiment = with_flags(Experiment.read(arguments.experiment), arguments)
    for flag, axis in (("seed", "sweep.seeds"), ("strategy", "sweep.strategies")):
        if getattr(arguments, flag) is not None:  # The flag narrows the sweep to its one value.
            experiment = experiment.changed({axis: []})
    out = arguments.out or Path("runs", f"{Path(experiment.name).name}-bench")

    with output_to_stderr(), ExitStack() as shown, located(str(arguments.experiment)):

        def watcher(title: str) -> list[Callable[[Any], Any]]:
            shown.close()
            print(printable(title), flush=True)
            return [shown.enter_context(display(sys.stderr))]

        try:
            with warnings_left_to_the_display():
                report = bench(experiment, out, plots=not arguments.no_plots, watcher=watcher)
        except KeyboardInterrupt:
            print("Stopped. Run the same command again to go on.")
            raise
    print(json_line(report) if arguments.json else report.markdown().rstrip())
    failed = [trial for trial in report.runs if trial.reason == "failed"]
    for trial in failed:
        print(f"{out / trial.run_dir} failed: {last_line(trial.error or '')}", file=sys.stderr)
    print(f"The report is in {out}", file=sys.stderr)
    return 1 if failed else 0
