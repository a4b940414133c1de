"""`python -m bench gpu`: the tests that need a GPU, then the speed of transfers and of rounds.

It needs no network and no data. The exit status is 1 if a test fails or a result is wrong. A goal
that is missed is only reported.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from bench.gpu import rounds, transfers
from bench.machine import hardware
from fedcore.errors import InvalidInput
from fedcore.weights import devices

_PARTS = ("tests", "transfers", "rounds")
_TESTS = ("tests/devices/accelerated", "tests/codec/test_device.py")
_TEST_SECONDS = 300


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench gpu", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda")
    add("--only", nargs="+", choices=_PARTS, default=_PARTS)
    add("--megabytes", type=int, default=512, help="of the weights to transfer")
    add("--repeats", type=int, default=3, help="of each transfer; the best counts")
    add("--workloads", nargs="+", choices=rounds.NAMES, default=rounds.NAMES)
    add("--rounds", type=int, default=6, help="the first is not timed")
    add("--cohort", type=int, default=50)
    options = parser.parse_args(argv)
    if min(options.megabytes, options.repeats, options.cohort, options.rounds - 1) < 1:
        parser.error("Give at least 2 rounds, and at least 1 of everything else.")
    try:
        devices.require_device(device := torch.device(options.device))
    except (InvalidInput, RuntimeError):
        parser.error(f"torch {torch.__version__} finds no device {options.device!r}.")
    if not devices.has_streams(device):
        parser.error(f"It needs an accelerator with streams, and {options.device!r} is none.")
    devices.make_current(device)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} (not CUDA)"
    print(f"{card}; {hardware()}, torch {torch.__version__}", flush=True)

    right = "tests" not in options.only or _tests_pass()
    if "transfers" in options.only:
        transfers.compare(device, options.megabytes, options.repeats)
    if "rounds" in options.only:
        right &= rounds.compare(device, options.workloads, options.rounds, options.cohort)
    return int(not right)


def _tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *_TESTS]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    root = Path(__file__).parents[2]
    try:
        return not subprocess.run(command, cwd=root, env=offline, timeout=_TEST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {_TEST_SECONDS} seconds.")
        return False
