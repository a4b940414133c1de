"""The session of `Processes`: jobs travel through sockets, and tensors through shared memory."""

import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import structs

from fedcore.errors import RunFailed
from fedcore.executors.broadcasts import BroadcastCache
from fedcore.executors.protocol import (
    JobDone,
    JobProgress,
    RunJob,
    WorkerError,
    WorkerLog,
    WorkerReady,
)
from fedcore.executors.shared_memory import Region, SharedTensorPool
from fedcore.executors.supervisor import TICK, PendingJob, Supervisor, WorkerSlot
from fedcore.executors.worker_process import WorkerProcess
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Finished, Progress, Result
from fedcore.weights import Weights
from fedcore.work import pickling


class ProcessPool(Supervisor):
    def __init__(
        self, size: int, spawn: Callable[[int], WorkerProcess], file: int, setup: WorkerConfig
    ) -> None:
        self._tensors = tensors = SharedTensorPool(file, setup.terms.layout)
        super().__init__(
            setup,
            [WorkerSlot(number, accepts_jobs=True) for number in range(size)],
            BroadcastCache(tensors.holding, tensors.release),
            BroadcastCache(pickling.without_weights),
        )
        self._spawn = spawn
        self._summing = not (setup.terms.collect or setup.terms.raw_updates)
        self._processes: dict[WorkerSlot, WorkerProcess] = {}
        self._totals: dict[int, Region] = {}
        self._next_look = self._next_read = 0.0
        self._selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)

    def start_worker(self, worker: WorkerSlot) -> None:
        new = self._spawn(worker.number)
        if (old := self._processes.get(worker)) is not None:
            self._selector.unregister(old.socket)
            old.close()
        self._processes[worker] = new
        self._selector.register(new.socket, selectors.EVENT_READ, worker)

    def stop_worker(self, worker: WorkerSlot) -> None:
        process = self._processes[worker].forked
        process.kill()
        cause = process.reap()
        self._read(worker)
        self.worker_lost(worker, cause, blameless=process.lost_server)

    def status(self, worker: WorkerSlot) -> tuple[int, int, float]:
        return self._processes[worker].status()

    def send(self, worker: WorkerSlot, pending: PendingJob) -> None:
        job, weights = pending.job, pending.weights.value if pending.weights else None
        if job.kind == "train" and self._summing and job.id not in self._totals:
            self._totals[job.id] = self._tensors.acquire()
        rest = pending.broadcast.value if worker.lacks("broadcast", pending.broadcast) else None
        total = self._totals.get(job.id)
        run = RunJob(job.id, job.kind, job.assignments, rest, weights, total)
        self._processes[worker].send(run, at_once=len(worker.jobs) == 1)

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        """Wait for news, but let short jobs' results gather first.

        Each time the host wakes, it takes a core from a worker. So while all workers have short
        jobs queued, it sleeps until one is about to begin its last.
        """
        if (pause := self._next_read - time.monotonic()) > 0 and timeout is None:
            time.sleep(pause)
        news = super().poll(timeout)
        for process in self._processes.values():
            process.flush()
        queues = ([each.seconds for each in worker.jobs.values()][1:-1] for worker in self.workers)
        spare = min(map(sum, queues))
        self._next_read = time.monotonic() + spare if spare < TICK else 0.0
        return news

    def receive(self, timeout: float) -> None:
        for worker, process in self._processes.items():
            process.flush()
            wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE * process.has_unsent)
            self._selector.modify(process.socket, wanted, worker)
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._wake_reader.recv(4096)
            else:
                self._read(key.data)
        # A worker's socket stays open after its death if a process that it forked has it too.
        if due := time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + TICK
        for worker, process in self._processes.items():
            if process.hung_up or (due and process.forked.is_dead()):
                self.stop_worker(worker)

    def result(self, pending: PendingJob) -> Result:
        result: Result = pending.report.result
        if not pending.report.summed or result.total is None:
            return result
        delta = self._tensors.deltas(self._totals[pending.job.id])
        return structs.replace(result, total=structs.replace(result.total, delta=delta))

    def hand_over(self) -> Weights | None:
        """Lend the driver the shared memory of a round's first sum.

        The driver adds the other blocks' sums to it and steps it in place, and workers then read it
        as the next weights. So the host neither allocates nor copies a model. The region is used
        again once its last tensor is gone, and what a run in memory keeps is copied out at its end.
        """
        if self.taken is None or not self.taken.report.summed:
            return None
        if (delta := self._tensors.lend(self._totals[self.taken.job.id])) is not None:
            del self._totals[self.taken.job.id]
        return delta

    def release(self, pending: PendingJob) -> None:
        if (region := self._totals.pop(pending.job.id, None)) is not None:
            self._tensors.release(region)

    def wake(self) -> None:
        with suppress(OSError):
            self._wake_writer.send(b"\0")

    def close(self) -> None:
        for process in self._processes.values():
            process.forked.kill()
        for process in self._processes.values():
            process.close()
        super().close()
        self._tensors.clear()
        for each in (self._selector, self._wake_reader, self._wake_writer):
            each.close()

    def _read(self, worker: WorkerSlot) -> None:
        for message in self._processes[worker].receive():
            match message:
                case JobDone():
                    self.job_done(worker, message.job, message, message.seconds)
                case WorkerReady():
                    self.worker_ready(worker)
                case JobProgress(progress):
                    self.job_progress(worker, progress)
                case WorkerLog(entry):
                    entry.handle()
                case WorkerError(error):
                    raise RunFailed(
                        "A worker process cannot run this task. Mend the error below, or pass "
                        f"executor=executors.InProcess().\n\n{error}"
                    )
