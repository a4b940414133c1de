"""The process's one connection to Ray: the host's if it has one, or ours while runs need it."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import ray

from fedcore.errors import RunFailed

_UNITS = 10_000
"""Ray counts each resource in these parts of one."""


class Connection:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._keeper: ThreadPoolExecutor | None = None

    @contextmanager
    def using(self, address: str | None) -> Iterator[None]:
        with self._lock:
            if not ray.is_initialized():
                self._keeper = _connect(address)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._keeper is not None:
                    with self._keeper as keeper:
                        self._keeper = None
                        keeper.submit(ray.shutdown).result()


def room_for(demand: dict[str, Any], *, at_most: int) -> int:
    """How many such actors fit in the cluster now. At least one, since a cluster may grow."""
    needs = {"CPU": demand["num_cpus"], "GPU": demand["num_gpus"], **demand["resources"]}
    needs = {name: amount for name, amount in needs.items() if amount}
    # Ray tells what is free only for the whole cluster, but an actor must fit on one node.
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    when_idle = sum(_fitting(needs, node["Resources"], at_most) for node in nodes if node["Alive"])
    return max(1, min(when_idle, _fitting(needs, ray.available_resources(), at_most)))


def _fitting(needs: dict[str, float], resources: dict[str, float], at_most: int) -> int:
    counts = [at_most]
    for name, amount in needs.items():
        held, each = round(resources.get(name, 0) * _UNITS), max(1, round(amount * _UNITS))
        if name == "GPU" and each < _UNITS:  # What is left of two cards makes no further share.
            cards, rest = divmod(held, _UNITS)
            counts.append(cards * (_UNITS // each) + rest // each)
        else:
            counts.append(held // each)
    return min(counts)


def _connect(address: str | None) -> ThreadPoolExecutor:
    """Connect from a thread of its own, and return that thread.

    A local Ray dies with the thread that started it, which may be a run that ends before another
    does. And on the main thread, Ray would replace the host's SIGTERM handler.
    """
    keeper = ThreadPoolExecutor(1, thread_name_prefix="fedcore-ray")
    try:
        keeper.submit(ray.init, address, include_dashboard=False, configure_logging=False).result()
    except Exception as error:
        keeper.shutdown()
        raise RunFailed(
            f"Cannot connect to Ray{f' at {address}' if address else ''}: {error} "
            "Check the cluster with `ray status`."
        ) from error
    return keeper


CONNECTION = Connection()
