"""What test_distributed.py launches on each rank: `on_ranks.py SCENARIO...`.

Each scenario's return value, or its error, goes to SCENARIO-RANK.json.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from fedcore import FedcoreError, Federation, get_platform, testing
from fedcore.data import load
from fedcore.executors import InProcess
from fedcore.training import LocalSGD, linear
from fedcore.weights import weights_sha256
from fedcore_adapters.distributed import DistributedExecutor
from tests.adapters.cluster import seeded

RANK = get_platform().get_distributed_addresses()[0]
LEAN = DistributedExecutor(local=InProcess())


def summary(result):
    return {"sha256": weights_sha256(result.weights), "rounds": result.rounds}


def dying():
    """Rank 1 is killed in round 3, the first time that it gets there."""

    def interlude(context):
        assert "WORLD_SIZE" not in os.environ
        assert not dist.is_initialized()
        trap(context)

    trap = seeded.trap("trapped", lambda: RANK == 1, lambda: os.kill(os.getpid(), signal.SIGKILL))
    return summary(seeded.federation(interlude, executor=LEAN, run_dir=f"run-{RANK}").run())


def finished():
    return summary(seeded.federation(executor=LEAN, run_dir=f"run-{RANK}").run())


def together():
    """A task's own fast path must be the same on ranks, or the bits would differ."""
    digits = load(clients=20)
    torch.manual_seed(0)
    task, model = LocalSGD(together=5), linear(digits.input_shape, digits.outputs)
    return [
        summary(Federation(task, model, digits.clients, 2, executor=executor).run())
        for executor in (LEAN, InProcess())
    ]


def conformance():
    testing.check_platform(get_platform())
    testing.check_executor(LEAN, isolates=False, platform=get_platform())
    return "passed"


def mismatch():
    seeded.federation(executor=LEAN, threads=1 + RANK).run()


def code_in_config():
    seeded.federation(executor=LEAN, config={"lr": print}).run()


for scenario in sys.argv[1:]:
    try:
        outcome = globals()[scenario]()
    except FedcoreError as error:
        if scenario == "dying":
            raise
        outcome = f"{type(error).__name__}: {error}"
    Path(f"{scenario}-{RANK}.json").write_text(json.dumps(outcome))
