"""The benchmarks' sandbox, for tests: one that cannot be made is a reason to skip."""

import time
from contextlib import contextmanager

import pytest

from bench import sandbox


@contextmanager
def sandboxed():
    if not sandbox.available():
        pytest.skip("needs Linux namespaces: run .ci/cluster, and the tests as root")
    with sandbox.sandboxed() as box:
        box.env["OMP_NUM_THREADS"] = "1"
        yield box


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.25)
    return found
