"""Running one trial in a process of its own, and watching it from outside."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from bench import sandbox
from bench.machine import tree_memory
from bench.speed.inputs import Inputs
from bench.speed.results import Repeat
from bench.speed.runners import Runner
from bench.speed.trial import UNWATCH, WATCH, Trial

_PATIENCE = 900
"""Seconds after which a runner is taken to hang."""


class RunnerFailed(Exception):
    """A runner could not be started, or did not finish."""


def run_trial(runner: Runner, python: Path | None, trial: Trial, inputs: Inputs) -> Repeat:
    """`python` is a peer's interpreter, or None for this one."""
    outputs, said, memory = Path(trial.outputs), deque[str](maxlen=30), None
    with _started(runner, python, trial) as (process, began), ExitStack() as watching:
        for line in process.stdout or ():
            said.append(line)
            if WATCH in line:
                memory = watching.enter_context(_sampled(psutil.Process(process.pid)))
                (outputs / "watching").touch()
            if UNWATCH in line:
                watching.close()
    # Flower logs a failure and exits with 0.
    if process.returncode or not (outputs / "ends.json").exists():
        raise RunnerFailed(f"It ended with status {process.returncode}:\n{''.join(said)}")
    ends = json.loads((outputs / "ends.json").read_text())
    accuracy, drift = inputs.judge(torch.load(outputs / "final.pt", weights_only=True))
    return Repeat(
        seconds=[b - a for a, b in pairwise(ends[:-1] if trial.watched else ends)],
        first_round=ends[0] - began,
        memory=max(memory) if memory else None,
        accuracy=accuracy,
        drift=drift,
    )


@contextmanager
def _started(
    runner: Runner, python: Path | None, trial: Trial
) -> Iterator[tuple[subprocess.Popen[str], float]]:
    module, settings = f"bench.speed.{runner.module}", json.dumps(dataclasses.asdict(trial))
    command = [str(python or sys.executable), "-m", module, settings, *runner.flags]
    env = {"OMP_NUM_THREADS": str(trial.threads), "PYTHONPATH": str(sandbox.ROOT)}
    with ExitStack() as stack:
        try:
            box = None if python is None else stack.enter_context(sandbox.sandboxed())
        except RuntimeError as error:
            raise RunnerFailed(str(error)) from error
        began = time.time()
        if box is not None:
            process = box.start(*command, **env)
        else:
            process = subprocess.Popen(
                command,
                env={**os.environ, **env},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        stack.enter_context(process)
        alarm = threading.Timer(_PATIENCE, _kill, [psutil.Process(process.pid)])
        alarm.start()
        stack.callback(alarm.cancel)
        try:
            yield process, began
        except BaseException:
            _kill(psutil.Process(process.pid))
            raise


def _kill(root: psutil.Process) -> None:
    for process in (*root.children(recursive=True), root):
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def _sampled(root: psutil.Process) -> Iterator[list[int]]:
    """Samples of the tree's memory: one now, and more until the block is left."""
    samples, done = [tree_memory(root)], threading.Event()

    def sample() -> None:
        with suppress(psutil.Error):
            while not done.wait(0.02):
                samples.append(tree_memory(root))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
