"""Running clients in long-lived worker processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch

from fedcore.errors import InvalidInput
from fedcore.executors.cores import usable_cores
from fedcore.executors.fork_server import ForkServer, KeptServer, current_place
from fedcore.executors.payload import Payload
from fedcore.executors.pool import ProcessPool
from fedcore.executors.protocol import STATUS, WorkerInit
from fedcore.executors.shared_memory import extend, nameless_file
from fedcore.executors.worker_process import WorkerProcess
from fedcore.ports.executor import ClusterInfo, WorkerConfig
from fedcore.ports.task import Task
from fedcore.settings import checks
from fedcore.work.runner import require_data


class Processes:
    """Runs clients in worker processes, on Linux and macOS.

    Workers are never forks of your process. They get your functions through cloudpickle, so a
    script needs no `__main__` guard, and notebooks and closures work. A script's own classes also
    reach the processes that a trainer starts, as a `DataLoader` does. The weights, the data's
    tensors and frozen tensors are in shared memory once. Among the blocks of clients that wait, the
    one with the most rows goes first.

    **Starting** takes a few seconds, nearly all of it to import torch. The host starts one new
    interpreter, the *fork server*, which imports torch and fedcore, and every worker is a fork of
    that. Other libraries, such as transformers, are imported by each worker.

    **A pool** pays for that start once. Inside `with Processes() as pool`, the fork server is kept
    for every federation that is given `executor=pool`, and its import begins while your program
    goes on. Federations may use a pool one after another or at once. Each gets new workers of its
    own, so it inherits no model, global variable, patched library or since edited module from
    another. In a notebook, enter the pool with a `contextlib.ExitStack`, and close that in a later
    cell or leave it to the kernel's end.

    **From the host**, a worker takes these as they are when the run starts:

    - `sys.path`, the working directory and the levels of loggers.
    - torch's default dtype, determinism, anomaly detection and the flags in `torch.backends`, such
      as cuDNN's and TF32's. Workers on a cluster get these too.
    - Environment variables, `threads`, standard output and error, the user, limits and CPU
      affinity. If one of these has changed, a pool starts a new fork server.

    A worker has glibc keep freed memory for the next step: `MALLOC_MMAP_THRESHOLD_` is 32 MiB and
    `MALLOC_TRIM_THRESHOLD_` 256 MiB, unless you set them. If a step makes tensors above 32 MiB, 1
    GiB for both saves more time, for a somewhat higher peak.

    **Ending.** Workers, and all that a trainer has started, end with the run or the host, even if
    that is killed by `SIGKILL`. The shared memory has no name that could outlive them. If the fork
    server is killed, its workers die with it; the run starts another, and blames no client.

    Args:
        workers: How many processes. The default is one for each `threads` usable cores (CPU
            affinity and cgroup quotas count), or with `device="cuda"` one for each visible GPU, and
            no more than the cohort.
    """

    SUPPORTED = os.name == "posix"
    _kept: KeptServer | None = None
    _entered = 0

    def __init__(self, workers: int | None = None) -> None:
        if not self.SUPPORTED:
            raise InvalidInput("Processes needs Linux or macOS. Pass executors.InProcess().")
        self.workers = (
            None if workers is None else checks.whole_number("workers", workers, at_least=1)
        )

    def __enter__(self) -> Self:
        if not self._entered:
            self._kept = KeptServer()
            self._kept.start()
        self._entered += 1
        return self

    def __exit__(self, *failure: object) -> None:
        """A run that is still under way keeps its workers until it ends."""
        self._entered -= 1
        if not self._entered and (kept := self._kept) is not None:
            self._kept = None
            kept.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is outside the `with` block."""
        return {key: value for key, value in vars(self).items() if key not in ("_kept", "_entered")}

    @contextmanager
    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> Iterator[ProcessPool]:
        """Start the workers of one run. The engine calls this."""
        require_data(setup, "Processes")
        device = torch.device(setup.device)
        devices = spread(device, _visible(device))
        room = usable_cores() // setup.threads if device.type == "cpu" else len(devices)
        count = self.workers or max(1, min(room, venue.cohort))
        with ExitStack() as stack:
            server, place = self._server(setup), current_place()
            stack.callback(lambda: server.release())  # It may have been replaced by then.
            stack.callback(os.close, payload_file := nameless_file())
            stack.callback(os.close, shared_file := nameless_file())
            payload = Payload.write(setup, payload_file)
            statuses = [extend(shared_file, STATUS.size) for _ in range(count)]

            def spawn(index: int) -> WorkerProcess:
                nonlocal server
                if not server.is_alive():
                    dead, server = server, self._server(setup)
                    dead.release()
                init = WorkerInit(index, devices[index % len(devices)], payload, statuses[index])
                return WorkerProcess(partial(server.fork, place), init, payload_file, shared_file)

            stack.callback((pool := ProcessPool(count, spawn, shared_file, setup)).close)
            for worker in pool.workers:
                pool.start_worker(worker)
            yield pool

    def _server(self, setup: WorkerConfig) -> ForkServer:
        if (kept := self._kept) is not None and (server := kept.get(setup.threads)) is not None:
            return server
        optimizers = setup.client_timeout is not None or uses_optimizers(setup.task)
        return ForkServer(setup.threads, optimizers=optimizers)


def uses_optimizers(task: Task) -> bool:
    """Say what the task declares. Without `torch.optim`, workers start a second sooner."""
    return bool(getattr(task, "uses_optimizers", True))


def spread(device: torch.device, visible: int) -> list[str]:
    """The devices that workers take in turn: "cuda" means all of them, and "cuda:1" that one."""
    if device.type == "cpu" or device.index is not None or visible < 2:
        return [str(device)]
    return [f"{device.type}:{index}" for index in range(visible)]


def _visible(device: torch.device) -> int:
    return int(torch.get_device_module(device).device_count())
