"""`fedcore serve`: what `fedcore run` and `fedcore bench` do, with the clients at real sites."""

import argparse
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import structs

from fedcore import Federation, executors
from fedcore.cli.plugins import (
    StudyFile,
    add_run_flags,
    cells,
    compare,
    conduct,
    experiment_of,
    given_settings,
    is_reference,
    json_line,
    parser_for,
    resolve,
    swept,
)
from fedcore.data import FederatedData
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, federation
from fedcore.harness.sites import ServedData, check_sweep, coordinator_rules, without_effect
from fedcore.stores import replace_file
from fedcore_adapters.dashboard import Dashboard
from fedcore_adapters.http.commands.console import logging_to_console, say
from fedcore_adapters.http.coordinator.executor import Coordinator
from fedcore_adapters.http.credentials import Credentials
from fedcore_adapters.http.server import serve

_SWEEP_PREPROCESSING = "preprocessing.json"

_ABOUT = """
Coordinate a run whose clients are real sites, each of which runs `fedcore join`. It takes the
experiment file and the flags of `fedcore run`. A file with a [study] table is served as a study
instead, whose results go into --run-dir.

  fedcore serve --credentials keys --host 0.0.0.0 --schema schema.toml \\
      --run-dir runs/heart --model linear --rounds 30

The sites' own test results lead the report, and choose the best checkpoint. Under a local privacy
mechanism they send none. The dashboard is under /watch/, with the watch token as the password. The
list of sites is read at the start, so make bundles for those that will come late too.
"""
_DETAILS = """
With --schema the coordinator holds no row. The schema has a label, and under [columns] each
column's keys. A list stands for its categories, and a word for its type.

  type         "number" or "category"; there is no free text
  categories   its values, whose case and spacing do not count
  range        the plausible values; one outside counts as missing
  mean, std    a known scale, which no site is then asked for
  unit         for those who prepare the tables; nothing is converted

A label that is a number makes a regression. The model has two inputs for each number (its z-score,
and whether it is missing) and one for each category, at most 100,000 in all. A table without a
header is read in the schema's order.

Before training, a run of one round asks each site for the count, mean and deviation of each number
in its training rows. The site's policy and audit log apply, and it counts as a turn. A site leaves
out a column whose figures would give away a count below its min_cell, or below 5, and a site with
its own privacy sends zeros. A column that no site describes is scaled by its range. A run with
--privacy asks for no scales, so each number then needs a range or a known scale. A resumed run
keeps its first scales.

Without --schema, --data names a sample that the coordinator may hold. It fixes the columns,
categories and scales, and its held-out rows are a central test. Each site then needs the file from
--write-preprocessing, and one with any other is refused.

Of [task], the sites get lr, epochs, steps, batch_size, momentum, weight_decay and max_grad_norm if
they are given. The rest of it, --workers and --device are only for the central test. Settings that
have no effect here are named when the command starts.

In place of an experiment file, module:function names a function that takes the Coordinator and
returns a Federation. It may set coordinator.watcher to a Dashboard.
"""


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    credentials = Credentials(arguments.credentials)
    if is_reference(str(arguments.experiment)):
        return _serve_function(arguments, given_settings(parser, arguments), credentials)
    if (study := StudyFile.read(arguments.experiment)) is not None:
        flags = given_settings(parser, arguments, in_file=False)  # It has checked the file's keys.
        return _serve_study(study, arguments, flags, credentials)
    experiment, given = experiment_of(arguments), given_settings(parser, arguments)
    if arguments.run_dir is None:  # The dashboard must know the folder before the run does.
        arguments.run_dir = _new_folder()
        argv = [*argv, "--run-dir", str(arguments.run_dir)]
    return _serve_experiment(experiment, arguments, argv, given, credentials)


def _serve_experiment(
    experiment: Experiment,
    arguments: argparse.Namespace,
    argv: list[str],
    given: Mapping[str, str],
    credentials: Credentials,
) -> int:
    if experiment.schema is not None:  # There is no central test.
        experiment = structs.replace(experiment, device=None, workers=None)
    coordinator = _coordinator(arguments, credentials, in_process=experiment.workers == 0)
    experiment = swept(experiment, arguments) if arguments.sweep else experiment
    runs = [each.experiment for each in cells(experiment)] if arguments.sweep else [experiment]
    served = ServedData.of(runs)
    rules: dict[str, str | None] = {
        **coordinator_rules(experiment, served),
        **_tls_rules(arguments),
    }
    if arguments.sweep:
        check_sweep(experiment, rules)
        rules |= {"sweep": None, "flag.profile": "No effect in a sweep"}
    else:
        rules |= {"flag.no_plots": rules["sweep"]}
    say(*without_effect(given, rules))
    served = _resumed(served, experiment, arguments)
    _write_preprocessing(served, arguments)

    sites = list(map(str, coordinator.sites))
    with _listening(coordinator, arguments, credentials) as url:
        if served.needs_scales:
            say("Asking the sites for the scales of their numbers.")
            coordinator.description = served.offer(runs[0]).description()
            served = served.pooling(runs[0], coordinator, sites)
            _write_preprocessing(served, arguments)
        _show_dashboard(coordinator, arguments.run_dir, url)
        if arguments.sweep:
            return _sweep(experiment, served, coordinator, sites, arguments)
        coordinator.description = (offer := served.offer(experiment)).description()
        if "ExampleDP" in offer.privacy:
            say("Each site keeps its own account of the privacy spent; `fedcore audit` shows it.")
        return conduct(
            arguments,
            argv,
            command="serve",
            executor=coordinator,
            sites=sites,
            experiment=experiment,
            data=served.data,
        )


def _serve_function(
    arguments: argparse.Namespace, given: Mapping[str, str], credentials: Credentials
) -> int:
    reason = "No effect, since the function builds the whole federation"
    _say_unused(arguments, given, reason, "run_dir", "no_plots")
    coordinator, reference = _coordinator(arguments, credentials), str(arguments.experiment)
    with _listening(coordinator, arguments, credentials):
        own = resolve(reference, Path.cwd())(coordinator)
        if not isinstance(own, Federation):
            raise InvalidInput(f"{reference} must take the Coordinator and return a Federation.")
        result = own.run()
    digest = result.weights_sha256
    summary = {"rounds": result.rounds, "reason": result.reason, "weights_sha256": digest}
    line = f"{result.rounds} rounds ({result.reason}): {digest}"
    print(json_line(summary) if arguments.json else line)
    return 0


def _serve_study(
    study: StudyFile,
    arguments: argparse.Namespace,
    given: Mapping[str, str],
    credentials: Credentials,
) -> int:
    _say_unused(arguments, given, "No effect in a study")
    coordinator, run_dir = _coordinator(arguments, credentials), arguments.run_dir or _new_folder()
    with _listening(coordinator, arguments, credentials) as url:
        _show_dashboard(coordinator, run_dir, url)
        return study.conduct(
            executor=coordinator,
            sites=list(map(str, coordinator.sites)),
            run_dir=run_dir,
            as_json=arguments.json,
            plots=not arguments.no_plots,
        )


def _say_unused(
    arguments: argparse.Namespace, given: Mapping[str, str], reason: str, *flags: str
) -> None:
    """Where no experiment is trained: of all its keys, of its flags, and of these `flags`."""
    unused = ("profile", "schema", "sweep", "write_preprocessing", *flags)
    rules = dict.fromkeys(("", *(f"flag.{name}" for name in unused)), reason)
    say(*without_effect(given, rules | _tls_rules(arguments)))


def _show_dashboard(coordinator: Coordinator, folder: Path, url: str) -> None:
    coordinator.watcher = Dashboard(folder)
    say(f"Watch at {url}/watch/ with the watch token as password")


def _new_folder() -> Path:
    return Path("runs", f"served-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _coordinator(
    arguments: argparse.Namespace, credentials: Credentials, *, in_process: bool = False
) -> Coordinator:
    coordinator = Coordinator(
        credentials.tokens,
        patience=arguments.patience,
        wait=None if arguments.wait == math.inf else arguments.wait,
        heartbeat=arguments.heartbeat,
        insecure=arguments.insecure and arguments.plain,
        executor=executors.InProcess() if in_process else None,
    )
    if not coordinator.sites:
        raise InvalidInput("There are no sites yet. Add some: fedcore credentials DIR --sites NAME")
    return coordinator


@contextmanager
def _listening(
    coordinator: Coordinator, arguments: argparse.Namespace, credentials: Credentials
) -> Iterator[str]:
    certificate = arguments.certificate or credentials.certificate
    serving = serve(
        coordinator,
        host=arguments.host,
        port=arguments.port,
        certificate=None if arguments.plain else certificate,
        key=None if arguments.plain else arguments.key,
        client_ca=credentials.ca if arguments.mutual_tls else None,
    )
    with logging_to_console(), serving as url:
        count = len(coordinator.sites)
        say(f"Waiting for {count} site{'s' * (count > 1)} at {url}")
        yield url


def _tls_rules(arguments: argparse.Namespace) -> dict[str, str | None]:
    if arguments.plain:
        unused = dict.fromkeys(("flag.certificate", "flag.key"), "No effect with --plain")
        return {"flag": None, **unused}
    return {"flag": None, "flag.insecure": "No effect without --plain"}


def _resumed(
    served: ServedData, experiment: Experiment, arguments: argparse.Namespace
) -> ServedData:
    """A run or a sweep that has begun keeps its scales, whichever sites are there now."""
    if served.schema is None:
        return served
    if not arguments.sweep:
        return served.resuming(experiment, arguments.run_dir)
    kept = arguments.run_dir.expanduser() / _SWEEP_PREPROCESSING
    return served.continuing(kept.read_bytes(), arguments.run_dir) if kept.exists() else served


def _write_preprocessing(served: ServedData, arguments: argparse.Namespace) -> None:
    if served.needs_scales:
        return
    text = served.data.preprocessing.to_json()
    if arguments.write_preprocessing is not None:
        arguments.write_preprocessing.write_text(text, encoding="utf-8")
    if arguments.sweep and served.schema is not None:
        (out := arguments.run_dir.expanduser()).mkdir(parents=True, exist_ok=True)
        replace_file(out / _SWEEP_PREPROCESSING, text.encode())


def _sweep(
    experiment: Experiment,
    served: ServedData,
    coordinator: Coordinator,
    sites: list[str],
    arguments: argparse.Namespace,
) -> int:
    def build(run: Experiment, data: FederatedData, **settings: Any) -> Federation:
        coordinator.description = served.offer(run).description()
        return federation(run, data, executor=coordinator, sites=sites, **settings)

    say(*served.data.notes, "A site serves more than one of these runs only with --standing.")
    return compare(experiment, arguments.run_dir, arguments, lambda run: served.data, build)


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("serve", _ABOUT, _DETAILS)
    add = parser.add_argument_group("serving").add_argument
    add(
        "--credentials",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder from `fedcore credentials`, or just its coordinator/",
    )
    add(
        "--schema",
        type=Path,
        metavar="FILE",
        help="a TOML file of the sites' columns, in place of --data; also the key `schema`",
    )
    add(
        "--write-preprocessing",
        type=Path,
        metavar="FILE",
        help="write the file for `join --preprocessing`, which can quote the sample's values",
    )
    add(
        "--sweep",
        action="store_true",
        help="serve each run of [sweep] to standing sites, and write the report into --run-dir",
    )
    add("--no-plots", action="store_true", help="leave the plots out of a report or a study")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8443, help="the port to listen on (default: 8443)")
    add("--mutual-tls", action="store_true", help="require each site's own certificate too")
    add(
        "--certificate",
        type=Path,
        metavar="PEM",
        help="a certificate in place of the folder's, as from a public authority; sites then "
        "name that authority with --ca",
    )
    add("--key", type=Path, metavar="PEM", help="its key, if that is in another file")
    add("--plain", action="store_true", help="serve without TLS, as behind a local proxy")
    add("--insecure", action="store_true", help="allow --plain beyond loopback")
    add(
        "--patience",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="how long a round waits for a silent site (default: 60)",
    )
    add(
        "--wait",
        type=float,
        default=600.0,
        metavar="SECONDS",
        help="how long to wait once all sites are gone, or inf (default: 600)",
    )
    add(
        "--heartbeat",
        type=float,
        metavar="SECONDS",
        help="the longest that a site's connection is idle (default: 5)",
    )
    add_run_flags(parser)
    return parser
