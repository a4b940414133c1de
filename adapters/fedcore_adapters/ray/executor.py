"""The Ray executor's settings. Ray is imported only when a run starts: that changes logging."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from msgspec import Struct, structs

from fedcore.errors import InvalidInput, MissingExtra
from fedcore.ports.executor import ClusterInfo, Session, WorkerConfig
from fedcore.ports.jobs import blocks
from fedcore.settings import number, whole_number
from fedcore.work import require_data


class RayExecutor(Struct, frozen=True, kw_only=True):
    """Runs clients on Ray actors, each of which holds one copy of the model.

    If the host has called `ray.init`, the run uses that connection and leaves it open. Otherwise it
    connects, or starts a local Ray, and shuts that down after the last run that uses it. Ray itself
    changes the process's log record factory and exception hook when it is imported, and a Ray that
    starts asks the cloud providers' metadata addresses where it is.

    The weights go into Ray's object store once a round, and one sum comes back for each block.

    | What happens | What the run does |
    | --- | --- |
    | A node or an actor is lost | Its block runs again, and a new actor starts once there is room |
    | A second actor dies on that block, on a live node | The client that was running fails |
    | A client passes `client_timeout` | The client fails, and its actor is replaced |
    """

    workers: int | None = None
    """How many actors to start. The default is as many as the cluster has free room for, and no
    more than a round has blocks."""
    cpus: float | None = None
    """Reserved for each worker. The default is the federation's `threads`."""
    gpus: float | None = None
    """Reserved for each worker. The default is 1 on a CUDA device, and otherwise 0. With 0.25, four
    share a GPU; Ray does not limit their memory."""
    resources: Mapping[str, float] = {}
    """Ray's custom resources, for each worker."""
    address: str | None = None
    """The cluster, as for `ray.init`. It is used only if the host has not connected."""
    patience: float = 300.0
    """The run fails after this many seconds without any worker."""

    def __post_init__(self) -> None:
        if find_spec("ray") is None:
            raise MissingExtra.of("RayExecutor", "ray")
        if self.workers is not None:
            whole_number("workers", self.workers, at_least=1)
        number("patience", self.patience, above=0)
        for name, amount in {"cpus": self.cpus, "gpus": self.gpus, **self.resources}.items():
            if amount is not None and number(name, amount, at_least=0) > 1 and amount % 1:
                raise InvalidInput(f"Ray takes {name} above 1 only in whole numbers, not {amount}.")

    def check_device(self, device: str) -> None:
        """Refuse a CUDA device with `gpus=0`. The machine that runs the script needs no GPU."""
        if torch.device(device).type == "cuda" and self.gpus == 0:
            raise InvalidInput(f"device={device!r} needs a GPU for each worker. Leave gpus=0 out.")

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[Session]:
        """Connect to Ray, start the actors, and give the session that hands them jobs."""
        from fedcore_adapters.ray.connection import CONNECTION, room_for
        from fedcore_adapters.ray.session import RaySession

        require_data(setup, "RayExecutor")
        on_gpu = torch.device(setup.device).type == "cuda"
        if on_gpu:  # Ray shows each actor its own GPU alone, whatever that one's number is.
            setup = structs.replace(setup, device="cuda")
        demand: dict[str, Any] = {
            "num_cpus": setup.threads if self.cpus is None else self.cpus,
            "num_gpus": int(on_gpu) if self.gpus is None else self.gpus,
            "resources": dict(self.resources),
        }
        with CONNECTION.using(self.address):
            workers = self.workers or room_for(demand, at_most=len(blocks(range(venue.cohort))))
            with closing(RaySession(setup, workers, demand, self.patience)) as session:
                yield session
