"""The four hospitals as processes with policies, around a coordinator that holds no row.

Each run is compared with a simulation on the same training and test rows, and each site's audit log
with the bodies that a proxy saw on their way to the coordinator.
"""

import json
import random
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import Struct

from bench.hospitals.recorder import recording
from bench.machine import hardware
from fedcore.harness import Experiment, federation
from fedcore_adapters.http import Credentials
from fedcore_adapters.http.site.audit import AuditReader
from fedcore_adapters.http.tls import Bundle

_HERE = Path(__file__).parent
_RATE = 0.03
_CATEGORIES = [2, 3, 6, 7, 9, 11, 13]
"""The numbers of the columns that the schema has as categories."""


class SitesTrial(Struct, frozen=True):
    simulated: float
    served: float
    """Accuracy in % on all test rows."""
    received: int
    unaccounted: int
    """Bytes in messages that are not in their site's audit log."""


def main(files: Sequence[Path], seeds: int, rounds: int) -> int:
    print("| Seed | Simulated | At sites | Bytes received | Not in an audit log |")
    print("| --- " * 5 + "|")
    trials = []
    for seed in range(seeds):
        with TemporaryDirectory() as folder:
            trials.append(each := trial(files, Path(folder), rounds, seed))
        accuracies = f"{each.simulated:.1f} | {each.served:.1f}"
        print(f"| {seed} | {accuracies} | {each.received:,} | {each.unaccounted:,} |", flush=True)
    simulated, served = fmean(t.simulated for t in trials), fmean(t.served for t in trials)
    print(
        f"\nMean test accuracy: {simulated:.2f}% simulated, {served:.2f}% at sites.\n{hardware()}"
    )
    return int(abs(simulated - served) > 1 or any(each.unaccounted for each in trials))


def trial(files: Sequence[Path], folder: Path, rounds: int, seed: int) -> SitesTrial:
    names = [_hold_out(file, folder, seed) for file in files]
    Credentials(keys := folder / "keys").issue(sites=names)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve: list[object] = ["serve", "--credentials", keys, "--plain", "--port", port]
    serve += ["--schema", _HERE / "schema.toml", "--run-dir", folder / "run", "--model", "linear"]
    serve += ["--rounds", rounds, "--lr", _RATE, "--seed", seed, "--patience", 600]
    with recording(port) as (url, received):
        joins: list[list[object]] = [
            [
                *("join", url, _HERE / "site.toml", "--bundle", keys / "sites" / f"{name}.pem"),
                *("--policy", _HERE / "policy.toml", "--state-dir", folder / name, "--workers", 0),
                *("--data", folder / f"{name}-train.csv", "--test", folder / f"{name}-test.csv"),
            ]
            for name in names
        ]
        outcome = _run_together([serve, *joins], folder)
    if outcome["examples"] or list(outcome["sites"]) != names:
        sys.exit(f"The coordinator held rows, or a site did not test: {outcome}")
    total = unaccounted = 0
    for name in names:
        logged = {(each.bytes, each.sha256) for each in AuditReader(folder / name).entries()}
        for message in received.messages(Bundle.read(keys / "sites" / f"{name}.pem").token):
            total += message[0]
            unaccounted += message[0] * (message not in logged)
    simulated = _simulate(folder, rounds, seed)
    return SitesTrial(simulated, 100 * outcome["metrics"]["accuracy"], total, unaccounted)


def _hold_out(file: Path, folder: Path, seed: int) -> str:
    """Write a fifth of a hospital's lines to one file and the rest to another. Gives its name."""
    name, lines = file.name.split(".")[1], file.read_text().splitlines(keepends=True)
    random.Random(seed).shuffle(lines)
    cut = round(len(lines) / 5)
    (folder / f"{name}-test.csv").write_text("".join(lines[:cut]))
    (folder / f"{name}-train.csv").write_text("".join(lines[cut:]))
    return name


def _run_together(commands: Sequence[Sequence[object]], folder: Path) -> dict[str, Any]:
    """The first command's JSON."""
    words = json.dumps([[*map(str, each), "--json"] for each in commands])
    launch = [sys.executable, "-m", "bench.hospitals.commands", str(folder), words]
    subprocess.run(launch, cwd=_HERE.parents[1], check=True)
    outcome: dict[str, Any] = json.loads((folder / "0.out").read_text())
    return outcome


def _simulate(folder: Path, rounds: int, seed: int) -> float:
    data = {"source": "*-train.csv", "test": "*-test.csv", "label": 14, "categorical": _CATEGORIES}
    data |= {"classes": Experiment.read(_HERE / "site.toml").data["classes"]}
    settings = {"model": "linear", "task": {"lr": _RATE}, "rounds": rounds, "seed": seed}
    experiment = Experiment.of({"folder": str(folder), "data": data, "workers": 0, **settings})
    return 100 * federation(experiment).run().metrics["test"]["accuracy"]
