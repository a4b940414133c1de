"""How ranks find each other. The host's default process group, if it has one, is left alone."""

import itertools
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from fedcore.errors import RunFailed
from fedcore.ports.executor import ClusterInfo
from fedcore_adapters.distributed.link import Channel, RankLink
from fedcore_adapters.distributed.nccl import nccl_pair

_c10d: Any = dist  # Its type stubs leave out these public classes.
_RENDEZVOUS_COUNT = itertools.count()
"""A script may run many federations. Every rank runs them in the same order."""


class Rendezvous:
    def __init__(self, cluster: ClusterInfo, nccl_device: str | None, timeout: float) -> None:
        assert cluster.addresses
        self._rank = cluster.rank
        self._address = cluster.addresses[0]
        self._nccl_device = nccl_device
        self._timeout = timedelta(seconds=timeout)
        self._prefix = f"fedcore/{next(_RENDEZVOUS_COUNT)}"

    def link(self, peer: int) -> RankLink:
        """Wait for the rank `peer`. Of the two, one is the leader."""
        side, key = int(self._rank > 0), f"{self._prefix}/{max(self._rank, peer)}"
        with self._explained(peer):
            store = _store(self._address, self._rank == 0, self._timeout)
            pair = _ask(store, key) if side else _answer(store, key, self._timeout)
            gloo = dist.ProcessGroupGloo(_c10d.PrefixStore(pair, store), side, 2, self._timeout)
            bulk = Channel(gloo, 1, peer)
            if self._nccl_device is not None:
                group = _c10d.PrefixStore(f"{pair}/nccl", store)
                nccl = nccl_pair(group, side, self._timeout)
                bulk = Channel(nccl, 0, peer, self._nccl_device)
        return RankLink(Channel(gloo, 0, peer), bulk, self._timeout.total_seconds())

    @contextmanager
    def _explained(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunFailed(
                f"Rank {self._rank} could not meet rank {peer} at {self._address} within "
                f"{self._timeout.total_seconds():g} seconds: {error}\nCheck that every rank runs "
                "the same script, and that MASTER_PORT is free and GLOO_SOCKET_IFNAME names a "
                "network that all nodes share."
            ) from error


def _ask(store: Any, key: str) -> str:
    """A follower's part in agreeing on a prefix that is new.

    torchrun's store outlives a restart, and still holds the dead ranks' addresses. Its count of
    restarts cannot tell them from the living, since each node counts only its own failures.
    """
    store.set(key, request := f"{key}/{uuid.uuid4().hex}")
    prefix: str = store.get(request).decode()
    store.set(prefix, "agreed")
    return prefix


def _answer(store: Any, key: str, timeout: timedelta) -> str:
    """The leader's part. The request that it finds may be a dead rank's, which never agrees."""
    prefix, deadline = f"{key}/{uuid.uuid4().hex}", time.monotonic() + timeout.total_seconds()
    while not store.check([prefix]):
        if time.monotonic() > deadline:
            raise RuntimeError("It did not come.")
        store.set(store.get(key).decode(), prefix)
        time.sleep(0.005)
    return prefix


@cache
def _store(address: str, leading: bool, timeout: timedelta) -> Any:
    """Kept for the life of the process. Otherwise a quick follower could begin the next federation
    on a store that is about to close."""
    host, _, port = address.rpartition(":")
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return _c10d.TCPStore(
        host.strip("[]"),
        int(port),
        is_master=leading and not launcher_serves,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
    )
