"""`fedcore serve`: what `fedcore run` does, with the clients at real sites."""

import argparse
import math
import os
import sys
import time
from pathlib import Path

from fedcore import Federation, executors
from fedcore.cli.plugins import (
    add_run_flags,
    conduct,
    experiment_of,
    is_reference,
    json_line,
    load_data,
    parser_for,
    resolve,
)
from fedcore.errors import InvalidInput
from fedcore_adapters.dashboard import Dashboard
from fedcore_adapters.http.commands.console import logging_to_console
from fedcore_adapters.http.coordinator.executor import Coordinator
from fedcore_adapters.http.credentials import Credentials
from fedcore_adapters.http.server import serve


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    credentials = Credentials(arguments.credentials)
    reference = str(arguments.experiment) if is_reference(str(arguments.experiment)) else None
    in_process = reference is None and experiment_of(arguments).workers == 0
    coordinator = Coordinator(
        credentials.tokens,
        patience=arguments.patience,
        wait=None if arguments.wait == math.inf else arguments.wait,
        heartbeat=arguments.heartbeat,
        insecure=arguments.insecure,
        executor=executors.InProcess() if in_process else None,
    )
    if not coordinator.sites:
        raise InvalidInput("There are no sites yet. Add some: fedcore credentials DIR --sites NAME")
    if arguments.write_preprocessing is not None:
        preprocessing = load_data(experiment_of(arguments)).preprocessing
        arguments.write_preprocessing.write_text(preprocessing.to_json(), encoding="utf-8")
    certificate = arguments.certificate or credentials.certificate
    serving = serve(
        coordinator,
        host=arguments.host,
        port=arguments.port,
        certificate=None if arguments.plain else certificate,
        key=arguments.key,
        client_ca=credentials.ca if arguments.mutual_tls else None,
    )
    with logging_to_console(), serving as url:
        print(f"Waiting for {len(coordinator.sites)} sites at {url}", file=sys.stderr, flush=True)
        if reference is not None:
            return _run_own(reference, coordinator, arguments.json)
        if arguments.run_dir is None:  # The dashboard must know the folder before the run does.
            arguments.run_dir = Path(
                "runs", f"served-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
            )
            argv = [*argv, "--run-dir", str(arguments.run_dir)]
        coordinator.watcher = Dashboard(arguments.run_dir)
        print(f"Watch at {url}/watch/ with the watch token as password", file=sys.stderr)
        sites = list(map(str, coordinator.sites))
        return conduct(arguments, argv, command="serve", executor=coordinator, sites=sites)


def _run_own(reference: str, coordinator: Coordinator, as_json: bool) -> int:
    federation = resolve(reference, Path.cwd())(coordinator)
    if not isinstance(federation, Federation):
        raise InvalidInput(f"{reference} must take the Coordinator and return a Federation.")
    result = federation.run()
    digest = result.weights_sha256
    summary = {"rounds": result.rounds, "reason": result.reason, "weights_sha256": digest}
    print(json_line(summary) if as_json else f"{result.rounds} rounds ({result.reason}): {digest}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "serve",
        "Coordinate real sites. The data here is the coordinator's own sample: it shapes the model "
        "and gives the central test. In place of an experiment file, module:function names a "
        "function that takes the Coordinator and returns a Federation.",
    )
    add = parser.add_argument_group("serving").add_argument
    add("--credentials", type=Path, required=True, metavar="DIR", help="from `fedcore credentials`")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=int, default=8443, help="(8443)")
    add("--mutual-tls", action="store_true", help="require each site's own certificate too")
    add("--certificate", type=Path, metavar="PEM", help="use this one instead of the folder's")
    add("--key", type=Path, metavar="PEM", help="its key, if that is in another file")
    add("--plain", action="store_true", help="no TLS, as behind a proxy on this machine")
    add("--insecure", action="store_true", help="allow --plain beyond loopback")
    add("--patience", type=float, default=60.0, metavar="SECONDS", help="for a silent site (60)")
    add("--wait", type=float, default=600.0, metavar="SECONDS", help="if all are gone (600; inf)")
    add("--heartbeat", type=float, metavar="SECONDS", help="the longest idle connection (5)")
    add("--write-preprocessing", type=Path, metavar="FILE", help="for `join --preprocessing`")
    add_run_flags(parser)
    return parser
