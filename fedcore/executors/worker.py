"""A worker process's life: unpack its payload, then run jobs until the host hangs up."""

import gc
import logging
import os
import pickle
import socket
import threading
import time
import traceback
from typing import TypeVar

import numpy as np
import torch
from msgspec import structs

from fedcore.clients import ClientId
from fedcore.executors.protocol import (
    LENGTH,
    STATUS,
    JobDone,
    JobProgress,
    RunJob,
    WorkerError,
    WorkerInit,
    WorkerLog,
    WorkerMessage,
    WorkerReady,
)
from fedcore.executors.shared_memory import SharedTensorPool, mapped
from fedcore.metrics import Split
from fedcore.ports.jobs import Broadcast, Job, Progress
from fedcore.work import messages
from fedcore.work.client import Observer
from fedcore.work.logs import LogEntry

T = TypeVar("T")


class _HostConnection:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._sending = threading.RLock()

    def send(self, message: WorkerMessage) -> None:
        data = messages.encode(message)
        with self._sending:
            self._socket.sendall(LENGTH.pack(len(data)) + data)

    def receive(self, kind: type[T]) -> T:
        head = self._reader.read(LENGTH.size)
        if len(head) < LENGTH.size:
            raise ConnectionResetError
        return messages.decode(self._reader.read(LENGTH.unpack(head)[0]), kind)


class _JobLoop(Observer):
    def __init__(self, host: _HostConnection, payload_file: int, shared_file: int) -> None:
        init = host.receive(WorkerInit)
        self._host, self._process = host, os.getpid()
        self._status = mapped(shared_file, init.status)
        self._runner = init.payload.runner(payload_file, init.device, self, init.worker)
        self._tensors = SharedTensorPool(shared_file, self._runner.terms.layout)
        self._broadcast = Broadcast(round=0, weights={})
        self._job = self._position = -1

    def perform(self, run: RunJob) -> None:
        self._job, started = run.job, time.perf_counter()
        if run.broadcast is not None:
            self._broadcast = pickle.loads(run.broadcast)  # The host's own: it holds `config`.
        weights = self._tensors.weights(run.weights) if run.weights else {}
        broadcast = structs.replace(self._broadcast, weights=weights)
        job = Job(id=run.job, kind=run.kind, broadcast=broadcast, assignments=run.assignments)
        result = self._runner.perform(job, self._tensors.deltas(run.total) if run.total else None)
        summed = result.total is not None and bool(run.total and result.total.delta)
        if summed and result.total is not None:
            result = structs.replace(result, total=structs.replace(result.total, delta={}))
        self._host.send(JobDone(run.job, result, summed, time.perf_counter() - started))

    def began(self, position: int) -> None:
        self._position = position
        self.calling(False)

    def calling(self, under_way: bool) -> None:
        since = time.clock_gettime(time.CLOCK_MONOTONIC) if under_way else 0.0
        self._status[: STATUS.size] = STATUS.pack(self._job, self._position, since)

    def logged(self, client: ClientId | None, split: Split, name: str, value: float) -> None:
        self._host.send(JobProgress(Progress(self._job, client, split, name, value)))

    def log_entry(self, entry: LogEntry) -> None:
        if os.getpid() == self._process:  # A loader's worker would garble the socket.
            self._host.send(WorkerLog(entry))
        else:
            logging.StreamHandler().handle(logging.makeLogRecord(entry.fields))


def serve(channel: int, payload_file: int, shared_file: int) -> None:
    for descriptor in (channel, payload_file, shared_file):
        os.set_inheritable(descriptor, False)
    # Forks of one process would otherwise draw the same numbers outside a client's turn.
    np.random.seed()
    torch.default_generator.seed()
    host = _HostConnection(channel)
    try:
        worker = _JobLoop(host, payload_file, shared_file)
        gc.freeze()  # Or each full collection would walk torch's million objects again.
        host.send(WorkerReady())
        while True:
            worker.perform(host.receive(RunJob))
    except ConnectionError:
        os._exit(0)
    except Exception:
        host.send(WorkerError(traceback.format_exc()))
    finally:
        os._exit(1)  # Without waiting for threads that a trainer left running.
