"""Kill a run at random instants, fill its disk, and compare the result with an unbroken run's."""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from bench.crash.victim import federation, story
from bench.machine import hardware
from fedcore import events, executors, open_run
from fedcore.errors import RunFailed
from fedcore.stores import verify

_ENDLESS = 10**6


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench crash", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument(
        "--with-workers", type=int, default=10, metavar="N", help="use Processes in every Nth start"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        if options.small_disk is None:
            # Start again with a small disk, and with shared memory that no other program uses.
            mounts = (
                'mount -t tmpfs -o size=6m none "$0" && mount -t tmpfs none /dev/shm && exec "$@"'
            )
            again = [sys.executable, "-m", "bench", "crash", *argv, "--small-disk", scratch]
            private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, scratch]
            return subprocess.run([*private, *again]).returncode
        print(hardware())
        return _report(_fill(options.small_disk)) | _report(_kill(Path(scratch) / "run", options))


def _report(checks: dict[str, bool]) -> int:
    for name, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'} {name}", flush=True)
    return int(not all(checks.values()))


def _victim(folder: Path, workers: int, pipe: Connection) -> None:
    def announce(event: events.Event) -> None:
        if isinstance(event, events.RoundCompleted):
            pipe.send(event.round)

    executor = executors.Processes(workers) if workers else executors.InProcess()
    doomed = federation(_ENDLESS, folder, executor, announce)
    pipe.send(0)
    doomed.run()


def _kill(folder: Path, options: argparse.Namespace) -> dict[str, bool]:
    # Victims are forked from a server that has only imported torch, which saves seconds on each.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.crash"])
    chance = random.Random(options.seed)
    killed = lost = workers_seen = leaked = 0
    for number in range(1, options.kills + 1):
        workers = 2 if number % options.with_workers == 0 else 0
        ours, theirs = context.Pipe(duplex=False)
        (host := context.Process(target=_victim, args=(folder, workers, theirs))).start()
        theirs.close()
        announced = ours.recv()
        # Some kills land in start-up and recovery. The others wait until rounds are under way.
        if chance.random() < 0.75:
            announced = ours.recv()
        time.sleep(chance.uniform(0, 0.08))
        children = psutil.Process(host.pid).children(recursive=True)
        host.kill()
        host.join()
        killed += host.exitcode == -signal.SIGKILL
        workers_seen += len(children)
        leaked += _survivors(children)
        announced = max([announced, *_drained(ours)])
        if announced:
            with open_run(folder) as store:
                lost += store.latest()[0] < announced

    rounds = open_run(folder).latest()[0] + 3
    resumed, whole = federation(rounds, folder).run(), federation(rounds, None).run()
    abandoned = resumed.store.count(events.AttemptAbandoned)
    print(f"{rounds} rounds, {abandoned} abandoned attempts, weights {resumed.weights_sha256[:16]}")
    return {
        f"{killed} of {options.kills} hosts died of SIGKILL": killed == options.kills,
        "no announced round was lost": not lost,
        "the final weights are an unbroken run's": resumed.weights_sha256 == whole.weights_sha256,
        "so are the events, metrics and checkpoints": story(resumed.store) == story(whole.store),
        "no state was ever damaged": not resumed.store.count(events.StateDamaged),
        "every digest matches": not verify(folder).problems,
        f"none of {workers_seen} workers outlived its host by a second": not leaked,
        "no shared memory is left": not any(Path("/dev/shm").iterdir()),
        "no file is left over": len(list(folder.glob("*/*"))) == 4 + len(whole.store.checkpoints()),
    }


def _fill(disk: Path) -> dict[str, bool]:
    """Start with almost no room, and free a little more after each failure."""
    ballast, rounds, failures = disk / "ballast", 12, 0
    ballast.write_bytes(bytes(shutil.disk_usage(disk).free))
    while True:
        try:
            resumed = federation(rounds, disk / "run").run()
            break
        except RunFailed as error:
            if "make room" not in str(error) or not ballast.stat().st_size:
                raise
            failures += 1
            os.truncate(ballast, max(0, ballast.stat().st_size - 24 * 1024))
    whole = federation(rounds, None).run()
    return {
        f"the disk was full {failures} times, each with a clear error": failures > rounds,
        "the final weights are an unbroken run's": resumed.weights_sha256 == whole.weights_sha256,
        "so are the events, metrics and checkpoints": story(resumed.store) == story(whole.store),
        "every digest matches": not verify(disk / "run").problems,
    }


def _drained(pipe: Connection) -> list[int]:
    rounds: list[int] = []
    with pipe:
        try:
            while pipe.poll():
                rounds.append(pipe.recv())
        except (EOFError, OSError):
            pass
    return rounds


def _survivors(processes: list[psutil.Process]) -> int:
    def alive(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 1
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return sum(map(alive, processes))
