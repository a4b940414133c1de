"""A worker process's life: unpack the cargo, then run jobs until the host hangs up."""

import gc
import importlib
import os
import pickle
import socket
import threading
import time
import traceback
from functools import partial
from typing import TypeVar

import torch
from msgspec import structs

from fedcore.clients import ClientId
from fedcore.executors import payload
from fedcore.executors.protocol import (
    LENGTH,
    STATUS,
    JobDone,
    JobProgress,
    RunJob,
    WorkerError,
    WorkerInit,
    WorkerMessage,
    WorkerReady,
)
from fedcore.executors.shared_memory import SharedTensorPool, mapped
from fedcore.metrics import Split
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Job, Progress
from fedcore.work import messages
from fedcore.work.client import Observer
from fedcore.work.runner import Runner

T = TypeVar("T")


class _HostConnection:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def send(self, report: WorkerMessage) -> None:
        data = messages.encode(report)
        with self._sending:
            self._socket.sendall(LENGTH.pack(len(data)) + data)

    def receive(self, kind: type[T]) -> T:
        head = self._reader.read(LENGTH.size)
        if len(head) < LENGTH.size:
            raise ConnectionResetError
        return messages.decode(self._reader.read(LENGTH.unpack(head)[0]), kind)


class _JobLoop(Observer):
    def __init__(self, link: _HostConnection, payload_file: int, shared_file: int) -> None:
        init = link.receive(WorkerInit)
        init.settings.apply()
        device = torch.device(init.device)
        if device.type != "cpu" and device.index is not None:
            torch.get_device_module(device).set_device(device)
        setup: WorkerConfig = structs.replace(
            payload.unpack(payload_file, init.setup, device), device=init.device
        )
        torch.set_num_threads(setup.threads)
        if setup.client_timeout is not None:
            # The first optimizer imports this, which takes seconds that are no client's fault.
            importlib.import_module("torch._dynamo")
        build = partial(payload.unpack, payload_file, init.model, device)
        self._link = link
        self._status = mapped(shared_file, init.status)
        self._runner = Runner(setup, self, build, init.worker)
        self._tensors = SharedTensorPool(shared_file, setup.terms.layout)
        self._broadcast = Broadcast(round=0, weights={})
        self._job = self._position = -1

    def perform(self, order: RunJob) -> None:
        self._job = order.job
        if order.broadcast is not None:
            self._broadcast = pickle.loads(order.broadcast)  # The host's own: it holds `config`.
        weights = self._tensors.weights(order.weights) if order.weights else {}
        broadcast = structs.replace(self._broadcast, weights=weights)
        job = Job(id=order.job, kind=order.kind, broadcast=broadcast, assignments=order.assignments)
        result = self._runner.perform(
            job, self._tensors.deltas(order.total) if order.total else None
        )
        summed = result.total is not None and bool(order.total and result.total.delta)
        if summed and result.total is not None:
            result = structs.replace(result, total=structs.replace(result.total, delta={}))
        self._link.send(JobDone(order.job, result, summed))

    def began(self, position: int) -> None:
        self._position = position
        self.calling(False)

    def calling(self, under_way: bool) -> None:
        since = time.clock_gettime(time.CLOCK_MONOTONIC) if under_way else 0.0
        self._status[: STATUS.size] = STATUS.pack(self._job, self._position, since)

    def logged(self, client: ClientId | None, split: Split, name: str, value: float) -> None:
        self._link.send(JobProgress(Progress(self._job, client, split, name, value)))


def serve(channel: int, payload_file: int, shared_file: int) -> None:
    for descriptor in (channel, payload_file, shared_file):
        os.set_inheritable(descriptor, False)
    link = _HostConnection(channel)
    try:
        worker = _JobLoop(link, payload_file, shared_file)
        gc.freeze()  # Or each full collection would walk torch's million objects again.
        link.send(WorkerReady())
        while True:
            worker.perform(link.receive(RunJob))
    except ConnectionError:
        os._exit(0)
    except Exception:
        link.send(WorkerError(traceback.format_exc()))
    finally:
        os._exit(1)  # Without waiting for threads that a trainer left running.
