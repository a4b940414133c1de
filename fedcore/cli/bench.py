"""`fedcore bench`: run an experiment's sweep and write its report."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedcore.cli.display import cause_line, display, warnings_left_to_the_display
from fedcore.cli.options import add_experiment_flags, parser_for, with_flags
from fedcore.cli.streams import output_to_stderr
from fedcore.cli.text import json_line, printable
from fedcore.harness import Experiment, federation
from fedcore.harness.arguments import located
from fedcore.harness.sweep import DataFactory, FederationFactory, data_cache, run_sweep

_DESCRIPTION = """
Run every strategy, setting and seed of an experiment's [sweep], and print a table that compares
them. Run the command again to resume. Flags override the file, and --seed or --strategy narrows the
sweep to that one.
"""
_EPILOG = """
If a run fails, the others still run, and the exit status is 1. These files are written:

  results.md          the table: mean and sample standard deviation over seeds
  results.json        the same with every run's history; see harness.Report
  rounds.png, time.png, bytes.png, simulated_time.png
                      the metric against each cost, as the mean in a band of one
                      standard deviation, over the costs that every seed spans
  partition.png       each client's rows by label, for the first seed
  runs/               an ordinary run folder for each run
"""


def main(argv: list[str]) -> int:
    parser = parser_for("bench", _DESCRIPTION, _EPILOG)
    add = parser.add_argument
    add("experiment", type=Path, metavar="EXPERIMENT.toml", help="the file with the sweep")
    add(
        "--out",
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="the folder for the report and the runs (default: runs/NAME-bench)",
    )
    add("--json", action="store_true", help="print results.json instead of the table")
    add("--no-plots", action="store_true", help="draw no plots, which need the `plots` extra")
    add_experiment_flags(parser)
    arguments = parser.parse_args(argv)
    experiment = swept(with_flags(Experiment.read(arguments.experiment), arguments), arguments)
    out = arguments.out or Path("runs", f"{Path(experiment.name).name}-bench")
    return compare(experiment, out, arguments, data_cache(), federation)


def swept(experiment: Experiment, arguments: argparse.Namespace) -> Experiment:
    """Narrow the sweep to the one value of `--seed` or `--strategy`, if those were given."""
    for flag, axis in (("seed", "sweep.seeds"), ("strategy", "sweep.strategies")):
        if getattr(arguments, flag) is not None:
            experiment = experiment.changed({axis: []})
    return experiment


def compare(
    experiment: Experiment,
    out: Path,
    arguments: argparse.Namespace,
    data_of: DataFactory,
    build: FederationFactory,
) -> int:
    """Run a sweep as `fedcore bench` does, and return the exit status.

    `data_of` gives the data of each run's experiment, and `build` takes the arguments of
    [`federation`][fedcore.harness.federation].
    """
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
            f"{printable(out / trial.run_dir)} failed: {cause_line(trial.error or '')}",
            file=sys.stderr,
        )
    print(f"The report is in {printable(out)}", file=sys.stderr)
    return 1 if failed else 0
