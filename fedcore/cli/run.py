"""`fedcore run`: train one federation."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

from msgspec import structs

from fedcore import Federation, events, get_platform, open_run
from fedcore.cli import text
from fedcore.cli.display import display, warnings_left_to_the_display
from fedcore.cli.options import add_run_flags, experiment_of, parser_for
from fedcore.cli.outcome import RunOutcome
from fedcore.cli.signals import on_stop
from fedcore.cli.streams import output_to_stderr
from fedcore.data import FederatedData
from fedcore.data.wording import counted
from fedcore.errors import AllClientsFailed, InvalidInput, RunDamaged, RunFailed
from fedcore.harness import Experiment, federation, write_trace
from fedcore.harness.arguments import located
from fedcore.harness.dataset import load_data
from fedcore.harness.history import has_started
from fedcore.harness.provenance import restore, with_fast
from fedcore.harness.registry import describe
from fedcore.ports.executor import Executor
from fedcore.stores.paging import paged

_DESCRIPTION = """
Train a federation. With no arguments, it trains on the embedded digits. A terminal shows a progress
bar, and a pipe or a file gets one line for each round. The last and the best checkpoints are kept.
Where that is faster, clients train in groups, which changes the rounding; --set task.fast=false
turns that off.
"""
_EPILOG = """
To resume a run, give its --run-dir; to extend it, raise --rounds too. The folder stores the
settings, but no secret, and it never runs code. So a run with a privacy key or a module:function
needs its whole command or experiment file again.

Under torchrun or srun, every rank runs the same command, --workers counts for each rank, and only
rank 0 prints and writes.

With --json, progress goes to standard error, and the result has these keys:

  rounds, seconds  the completed rounds, and the time spent in them
  reason           why the run ended
  clients          the number of clients
  examples         the number of training and test rows together
  metrics          the last test's loss and accuracy, or the training's if there
                   is no test set; for regression, the loss is the mean squared
                   error of z-scores and the accuracy is null
  splits           all the latest metrics, by split
  sites            for `fedcore serve`, each site's newest test: round, rows and
                   metrics. The sites' results then stand under `metrics` too,
                   and `examples` counts only the coordinator's rows
  weights_sha256   a digest of the final weights
  run_dir, trace   the paths of the run folder and of --profile's file
  best             the best checkpoint's round, metric, value and path
  privacy          the epsilon and delta spent, or null
  warnings         each one's code, message and round
  notes            what was inferred about the data
"""

_UNTRAINED = (
    "The clients keep some layers, so the test figures are of a model in which those are "
    "untrained. To test each client's own model, add --set data.test_on_clients=true."
)


def main(argv: list[str]) -> int:
    parser = parser_for("run", _DESCRIPTION, _EPILOG)
    add_run_flags(parser)
    arguments = parser.parse_args(argv)
    experiment, leads = experiment_of(arguments), get_platform().get_distributed_addresses()[0] == 0
    if leads and experiment.storage is not None and arguments.run_dir is not None:
        restore(experiment, arguments.run_dir)
    experiment = with_fast(experiment, arguments.run_dir, if_new=True)
    if leads:
        return conduct(arguments, argv, experiment=experiment)
    with on_stop(lambda number: None):  # Every rank gets the signal, and rank 0 acts on it.
        # Rank 0 alone writes.
        experiment = structs.replace(experiment, storage=None, snapshots=[])
        if federation(experiment).run().reason == "stopped":
            raise KeyboardInterrupt  # A scheduler would not start a rank again that had succeeded.
    return 0


def conduct(
    arguments: argparse.Namespace,
    argv: list[str],
    *,
    command: str = "run",
    executor: Executor | None = None,
    sites: Sequence[str] | None = None,
    experiment: Experiment | None = None,
    data: FederatedData | None = None,
    adapt: Callable[[Federation], Federation] = lambda built: built,
) -> int:
    """Train as `fedcore run` does, with its progress display and its outcome, and return 0.

    Args:
        arguments: The parsed arguments of `add_run_flags`.
        argv: The words that they came from, to print the command that resumes a stopped run.
        command: The name of that command.
        executor: An executor to use instead of the experiment's.
        sites: The names of real sites to use as the clients.
        experiment: An experiment to use instead of the one that the arguments describe.
        data: The experiment's data, if it is already loaded.
        adapt: Given the federation that was built, it returns the one to run.
    """
    experiment, place = experiment or experiment_of(arguments), str(arguments.experiment or "")
    with output_to_stderr() if arguments.json else nullcontext():
        with located(place), warnings_left_to_the_display():  # They are among the notes.
            data = data or load_data(experiment)
        clients = len(data.clients if sites is None else sites)
        run_dir = arguments.run_dir or _fresh_folder(experiment.name)
        trace = run_dir.expanduser() / "trace.json" if arguments.profile else None
        progress = display(sys.stdout)
        try:
            with located(place):
                ready = federation(
                    experiment,
                    data,
                    run_dir=run_dir,
                    subscribers=[progress],
                    executor=executor,
                    sites=sites,
                )
            ready = adapt(ready)
            for line in (*data.notes, _introduction(experiment, data, sites)):
                progress.say(line)
            with progress, warnings_left_to_the_display():
                result = ready.run()
        except (KeyboardInterrupt, RunFailed) as error:
            if has_started(run_dir) and not isinstance(error, AllClientsFailed | RunDamaged):
                folder = [] if arguments.run_dir else ["--run-dir", run_dir]
                again = text.command(command, *argv, *folder)
                print(f"Stopped. Completed rounds are kept; to go on:\n  {again}", file=sys.stderr)
            raise
        finally:
            if arguments.run_dir is None:
                with suppress(OSError):  # The folder is empty only if the run never began.
                    run_dir.rmdir()
            if trace is not None and has_started(run_dir):
                with open_run(run_dir) as store:
                    write_trace(store, trace)
        started = result.store.last(events.RunStarted)
        if data.test is not None and started and started.layout.having("local"):
            print(_UNTRAINED)
            data = structs.replace(data, notes=(*data.notes, _UNTRAINED))
        outcome = RunOutcome.of(
            result, run_dir, data, clients=clients, served=sites is not None, trace=trace
        )
        print(*map(text.printable, outcome.lines()), sep="\n")
    if arguments.json:
        print(text.json_line(outcome))
    with result.store as store:
        if result.rounds and all(done.skipped for done in paged(store, events.RoundCompleted)):
            raise RunFailed(
                "No round changed the model. If the updates were not finite, lower --lr; "
                f"`{text.command('show', run_dir)}` has the reasons."
            )
    return 0


def _introduction(experiment: Experiment, data: FederatedData, sites: Sequence[str] | None) -> str:
    kind = "labels" if data.multilabel else "classes"
    target = f"{len(data.labels)} {kind}" if data.classification else "regression"
    cohort = f", {experiment.cohort} a round" if experiment.cohort else ""
    training = f"Training {describe(experiment.model)} with {describe(experiment.strategy)}"
    if sites is not None:
        return f"{training} ({target}) at {counted(len(sites), 'site')}{cohort}."
    examples, clients = counted(data.examples, "example"), counted(len(data.clients), "client")
    return f"{training} on {examples} ({target}): {clients}{cohort}."


def _fresh_folder(name: str) -> Path:
    stem = "-".join(filter(None, [Path(name).name[:60], time.strftime("%Y%m%d-%H%M%S")]))
    for number in count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)  # Making it claims it, against a run begun this second.
            break
        except OSError as error:
            if not folder.exists():
                raise InvalidInput(
                    f"{folder} cannot be made: {error.strerror}. Choose a place with --run-dir."
                ) from None
    return folder
