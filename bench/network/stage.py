"""A coordinator in this process, and its sites in others."""

import multiprocessing
import secrets
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from fedcore import RunResult, events
from fedcore_adapters.http import Coordinator, serve

T = TypeVar("T")


@contextmanager
def staged(
    sites: Callable[..., T], groups: Sequence[Sequence[int]], *arguments: Any, **settings: Any
) -> Iterator[tuple[Coordinator, list[Future[T]]]]:
    """Runs `sites(url, tokens, *arguments)` in one process for each group of clients."""
    tokens = {client: secrets.token_urlsafe() for group in groups for client in group}
    coordinator = Coordinator(tokens, **{"patience": 600, "wait": 0, **settings})
    with (
        ProcessPoolExecutor(len(groups), multiprocessing.get_context("spawn")) as processes,
        serve(coordinator) as url,
    ):
        shares = ({client: tokens[client] for client in group} for group in groups)
        yield coordinator, [processes.submit(sites, url, share, *arguments) for share in shares]


def seconds_a_round(result: RunResult) -> float:
    return median_gap([event.time for event in result.store.events(events.RoundCompleted)])


def median_gap(ends: Sequence[float]) -> float:
    """The first round, which waits for everyone to start, is left out."""
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def peak_gib() -> float:
    """This process's peak resident memory."""
    status = Path("/proc/self/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) / 2**20, 2)
