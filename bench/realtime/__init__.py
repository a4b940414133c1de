"""FedBuff in real time against FedAvg, on eight loopback sites of which one is ten times slower."""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.machine import hardware
from bench.realtime import parties
from fedcore import events, executors, open_run
from fedcore.stores import run_id


@contextmanager
def _process(*arguments: object) -> Iterator["subprocess.Popen[bytes]"]:
    command = [
        sys.executable,
        "-c",
        f"from {parties.__name__} import main; main()",
        *map(str, arguments),
    ]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def _completed(folder: Path) -> int:
    if run_id(folder) is None:
        return 0
    with open_run(folder) as store:
        return store.count(events.RoundCompleted)


def _train(folder: Path, strategy: str, seed: int, *, kill_after: int = 0) -> None:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with ExitStack() as stack:
        for site in range(parties.SITES):
            stack.enter_context(_process("site", port, seed, site))
        if kill_after:
            with _process("coordinator", port, seed, strategy, folder) as first:
                while _completed(folder) < kill_after and first.poll() is None:
                    time.sleep(0.02)
        with _process("coordinator", port, seed, strategy, folder) as coordinator:
            if coordinator.wait():
                sys.exit("The coordinator failed.")


def _outcome(folder: Path) -> tuple[float, int]:
    """The seconds from the first round's start to the target, and the rounds."""
    with open_run(folder) as store:
        first, last = store.events(events.RoundStarted)[0], store.events(events.RoundCompleted)[-1]
    if last.metrics["test"]["accuracy"] < parties.TARGET:
        sys.exit("The run ended below the target.")
    return last.time - first.time, last.round


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench realtime", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, ratios = range(parser.parse_args(argv).seeds), []
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        for seed in seeds:
            found = {}
            for strategy in parties.STRATEGIES:
                _train(folder := Path(scratch, f"{strategy}-{seed}"), strategy, seed)
                found[strategy] = _outcome(folder)
            ratios.append(found["FedBuff"][0] / found["FedAvg"][0])
            shown = (f"{name} {s:.1f} s in {rounds} rounds" for name, (s, rounds) in found.items())
            print(f"seed {seed}, to {parties.TARGET:.0%}: {', '.join(shown)}", flush=True)
        print(f"FedBuff takes {statistics.mean(ratios):.2f} of FedAvg's time")

        _train(folder := Path(scratch, "killed"), "FedBuff", 0, kill_after=12)
        clients = parties.load(0).clients
        replayed = parties.federation(0, "FedBuff", clients, executors.InProcess(), folder).replay()
        with open_run(folder) as store:
            starts = store.count(events.RunStarted)
            stalest = max(each.staleness for each in store.events(events.UpdateAccepted))
        print(
            f"With its coordinator killed: {_outcome(folder)[1]} rounds in {starts} starts, with "
            f"updates up to {stalest} rounds old. The first round to differ when a simulation "
            f"replays it: {replayed.first_difference}"
        )
    return int(replayed.first_difference is not None)
