"""`fedcore join`: be one site of a served run."""

import argparse
import asyncio
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anyio
from msgspec import structs
from safetensors.torch import save_file
from torch import Tensor

from fedcore import executors
from fedcore.cli.plugins import (
    add_experiment_flags,
    experiment_of,
    is_reference,
    json_line,
    load_data,
    on_stop,
    parser_for,
    printable,
    resolve,
    seeded_model,
    task_of,
)
from fedcore.clients import ClientData
from fedcore.data import FederatedData, Preprocessing
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment
from fedcore.weights import weights_sha256
from fedcore_adapters.http.commands.console import logging_to_console
from fedcore_adapters.http.site.client import Participation
from fedcore_adapters.http.site.joining import join
from fedcore_adapters.http.tls import Bundle, read_text

_TOKEN_VARIABLE = "FEDCORE_TOKEN"


def main(argv: list[str]) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    token = os.environ.pop(_TOKEN_VARIABLE, None)  # The trainer's process has no need of it.
    if arguments.bundle is None and token is None:
        raise InvalidInput(f"Pass the site's --bundle, or put its token in {_TOKEN_VARIABLE}.")
    if arguments.save is not None and (
        arguments.save.is_dir() or not arguments.save.parent.is_dir()
    ):
        raise InvalidInput(f"--save {arguments.save} must name a file in a folder that exists.")
    settings = {
        **({"token": token} if arguments.bundle is None else {"bundle": arguments.bundle}),
        **{key: getattr(arguments, key) for key in ("ca", "state_dir", "proxy", "insecure")},
        "patience": None if arguments.patience == math.inf else arguments.patience,
        **_site(arguments),
    }
    with logging_to_console():
        part = anyio.run(_join_until_stopped, arguments.url, settings)
    if part is None:
        raise KeyboardInterrupt
    if arguments.save is not None and part.weights is not None:
        tensors = {name: t.clone() for name, t in part.weights.items() if isinstance(t, Tensor)}
        save_file(tensors, arguments.save)
    digest = None if part.stored is None else weights_sha256(part.stored)
    if arguments.json:
        summary = {"client": part.client, "rounds": part.rounds, "reason": part.reason}
        print(json_line({**summary, "weights_sha256": digest}))
    else:
        missed = "" if digest else " This site came too late for the final weights."
        print(printable(f"The run ended after round {part.rounds} ({part.reason}).{missed}"))
    return 0


async def _join_until_stopped(url: str, settings: dict[str, Any]) -> Participation | None:
    """A signal cancels the site, so that it takes its leave and no round waits for it."""
    loop = asyncio.get_running_loop()
    with anyio.CancelScope() as scope:

        def stop(number: int) -> None:
            loop.call_soon_threadsafe(scope.cancel)

        with on_stop(stop):
            return await join(url, **settings)
    return None


def _site(arguments: argparse.Namespace) -> Mapping[str, Any]:
    """The task, the model and the data, as arguments of `join`."""
    if is_reference(reference := str(arguments.experiment)):
        own = resolve(reference, Path.cwd())()
        if not isinstance(own, Mapping) or not own.keys() >= {"task", "model", "data"}:
            raise InvalidInput(f"{reference} must return a dict with task, model and data.")
        return own
    experiment = experiment_of(arguments)
    if arguments.preprocessing is None:
        name = arguments.client or (arguments.bundle and Bundle.read(arguments.bundle).site)
        data, rows = _share_of(experiment, name)
    else:
        data, rows = _own_rows(experiment, arguments.preprocessing)
    folder = Path(experiment.folder)
    return {
        "task": task_of(experiment, data),
        "model": seeded_model(
            experiment.model, folder, data.input_shape, data.outputs, experiment.seed
        ),
        "data": rows,
        "device": experiment.device,
        "executor": executors.InProcess() if experiment.workers == 0 else None,
    }


def _share_of(experiment: Experiment, name: str | None) -> tuple[FederatedData, ClientData]:
    """A rehearsal: every site loads all the data, and keeps one client's share."""
    data = load_data(experiment)
    if name is None or name not in data.clients:
        raise InvalidInput(
            f"The data has no client {name!r}; it has {', '.join(list(data.clients)[:10])}. Choose "
            "one with --client. If all these rows are this site's own, pass the coordinator's "
            "--preprocessing, so that every site encodes its rows alike."
        )
    return data, data.clients[name]


def _own_rows(experiment: Experiment, path: Path) -> tuple[FederatedData, ClientData]:
    """The rows that are held out test the global model here."""
    unused = ("partition", "only", "pooled", "test_on_clients")
    table = {key: value for key, value in experiment.data.items() if key not in unused}
    table |= {"clients": 1, "preprocessing": Preprocessing.from_json(read_text(path))}
    data = load_data(structs.replace(experiment, data={**table, "partition": "iid"}))
    (rows,) = data.clients.values()
    return data, structs.replace(rows, test=data.test)


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "join",
        "Train as one site of a served run. The model, the task and the data are this site's own; "
        "the coordinator sets the rest. In place of an experiment file, module:function names a "
        "function that returns the arguments of `join` as a dict: task, model, data and any more.",
    )
    parser.add_argument("url", metavar="URL")
    parser.add_argument("experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml")
    add = parser.add_argument_group("joining").add_argument
    add("--bundle", type=Path, metavar="FILE", help=f"the site's; or else set {_TOKEN_VARIABLE}")
    add("--ca", type=Path, metavar="PEM", help="the authority to trust, if not the bundle's")
    add("--preprocessing", type=Path, metavar="FILE", help="from `serve --write-preprocessing`")
    add("--client", metavar="NAME", help="without it, the share to train on (the site's name)")
    add("--state-dir", type=Path, metavar="DIR", help="keeps the client's state across restarts")
    add("--patience", type=float, default=600.0, metavar="SECONDS", help="for an answer (600; inf)")
    add("--proxy", metavar="URL", help="(default: HTTPS_PROXY)")
    add("--insecure", action="store_true", help="allow plain HTTP beyond loopback")
    add("--save", type=Path, metavar="FILE", help="write the final weights as safetensors")
    add("--json", action="store_true", help="print the result as one JSON object")
    add_experiment_flags(parser)
    return parser
