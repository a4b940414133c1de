"""`fedcore bench`: run an experiment's sweep and write its report."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedcore.cli.display import display, warnings_left_to_the_display
from fedcore.cli.options import add_experiment_flags, parser_for, with_flags
from fedcore.cli.streams import output_to_stderr
from fedcore.cli.text import json_line, last_line, printable
from fedcore.harness import Experiment, federation
from fedcore.harness.arguments import located
from fedcore.harness.sweep import DataFactory, FederationFactory, data_cache, run_sweep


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
    experiment = swept(with_flags(Experiment.read(arguments.experiment), arguments), arguments)
    out = arguments.out or Path("runs", f"{Path(experiment.name).name}-bench")
    return compare(experiment, out, arguments, data_cache(), federation)


def swept(experiment: Experiment, arguments: argparse.Namespace) -> Experiment:
    for flag, axis in (("seed", "sweep.seeds"), ("strategy", "sweep.strategies")):
        if getattr(arguments, flag) is not None:  # The flag narrows the sweep to its one value.
            experiment = experiment.changed({axis: []})
    return experiment


def compare(
    experiment: Experiment,
    out: Path,
    arguments: argparse.Namespace,
    data_of: DataFactory,
    build: FederationFactory,
) -> int:
    """Run the sweep, and show its progress and its report."""
    with output_to_stderr(), ExitStack() as shown, located(str(arguments.experiment or "")):

        def watcher(title: str) -> list[Callable[[Any], Any]]:
            shown.close()
            print(printable(title), flush=True)
            return [shown.enter_context(display(sys.stderr))]

        try:
            with warnings_left_to_the_display():
                report = run_sweep(
                    experiment, out, data_of, build, watcher, plots=not arguments.no_plots
                )
        except KeyboardInterrupt:
            print("Stopped. Run the same command again to go on.")
            raise
    table = map(printable, report.markdown().rstrip().split("\n"))
    print(json_line(report) if arguments.json else "\n".join(table))
    failed = [trial for trial in report.runs if trial.reason == "failed"]
    for trial in failed:
        print(
            f"{printable(out / trial.run_dir)} failed: {last_line(trial.error or '')}",
            file=sys.stderr,
        )
    print(f"The report is in {printable(out)}", file=sys.stderr)
    return 1 if failed else 0
