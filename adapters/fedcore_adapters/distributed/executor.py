"""The executor for a script that a launcher starts once for each rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast

import torch
import torch.distributed as dist
from msgspec import Struct, field, structs

from fedcore.errors import InvalidInput
from fedcore.executors import Processes
from fedcore.ports.executor import ClusterInfo, Executor, FinalState, Session, WorkerConfig
from fedcore.ports.task import Task
from fedcore.settings import number
from fedcore_adapters.distributed.follower import Follower
from fedcore_adapters.distributed.leader import Leader
from fedcore_adapters.distributed.protocol import Hello
from fedcore_adapters.distributed.rendezvous import Rendezvous
from fedcore_adapters.distributed.single_rank import SingleRankTask


class DistributedExecutor(Struct, frozen=True, kw_only=True):
    """Spreads each round over the platform's ranks, with torch.distributed.

    It is the default where the platform has several ranks. Without a launcher it is `local` alone,
    so the script also runs on a laptop.

    - Rank 0 owns the log, the run folder and the subscribers, and trains too. `run()` returns the
      final model on every rank, but only rank 0's `result.store` has events.
    - Every rank must build the same federation. Another seed, strategy, model, list of clients or
      release of torch is refused at the start.
    - The largest waiting block goes to the rank with the fewest examples left. Lazy clients are not
      loaded to be measured, so their blocks go to whichever rank is free.
    - Nothing is unpickled, so `config` may hold only numbers, text, tensors and containers of them.
    - `device="cuda"` means the GPU of the rank's place on its node.
    - Trainers see no `RANK` or `WORLD_SIZE`, and fedcore makes no default process group. So Hugging
      Face's `Trainer` does not average different clients' gradients.
    - If a rank dies, the others raise `RunFailed`.

    If nodes have several networks, set `GLOO_SOCKET_IFNAME` to one that they share.
    """

    local: Executor = field(default_factory=lambda: Processes(workers=1))
    """What each rank runs its share on. `InProcess()` saves a process, but a client that crashes
    then takes its rank with it."""
    backend: Literal["gloo", "nccl"] = "gloo"
    """What carries weights and sums. `"nccl"` needs a GPU for each rank. Sums are added on the CPU,
    so it helps only where its network is faster than TCP."""
    timeout: float = 300.0
    """Seconds to wait for a rank to arrive, and of silence after which it counts as dead. A rank
    with a slow client is not silent."""

    def __post_init__(self) -> None:
        number("timeout", self.timeout, above=0)
        if self.backend not in ("gloo", "nccl"):
            raise InvalidInput(f'backend must be "gloo" or "nccl", not {self.backend!r}.')
        if self.backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise InvalidInput('NCCL needs a GPU and a CUDA build of torch. Use backend="gloo".')

    def leads(self, venue: ClusterInfo) -> bool:
        """Whether this process is rank 0, which runs the rounds."""
        return venue.rank == 0

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[Session]:
        """On rank 0, wait for the other ranks, and give the session that hands them jobs."""
        ranks = len(venue.addresses or ())
        if ranks < 2:
            with self.local.open(setup, venue) as local:
                yield local
            return
        rendezvous = self._rendezvous(setup, venue)
        with self.local.open(_for_this_rank(setup), venue) as local:
            leader = Leader(local, setup)
            try:
                for rank in range(1, ranks):
                    leader.admit(rendezvous.link(rank))
                leader.greet(venue)
                yield leader
            except BaseException as error:
                leader.close(error)
                raise
            leader.close(None)

    def follow(self, setup: WorkerConfig, venue: ClusterInfo) -> FinalState:
        """On any other rank, run the jobs of rank 0 until the run ends."""
        rendezvous = self._rendezvous(setup, venue)
        with self.local.open(_for_this_rank(setup), venue) as local:
            return Follower(local, rendezvous.link(0)).serve(Hello.of(setup, venue, local.capacity))

    def _rendezvous(self, setup: WorkerConfig, venue: ClusterInfo) -> Rendezvous:
        gpu = _own_gpu(setup.device if setup.device.startswith("cuda") else "cuda")
        return Rendezvous(venue, gpu if self.backend == "nccl" else None, self.timeout)


def _for_this_rank(setup: WorkerConfig) -> WorkerConfig:
    return structs.replace(
        setup, task=cast(Task, SingleRankTask(setup.task)), device=_own_gpu(setup.device)
    )


def _own_gpu(device: str) -> str:
    """A plain "cuda" becomes this rank's GPU. Slurm and Kubernetes may show a rank only one."""
    if device != "cuda" or not torch.cuda.is_available():
        return device
    place = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return f"cuda:{place % torch.cuda.device_count()}"
