"""Run in BlazeFL's venv, at its fastest: its thread pool, on a Python without the GIL.

Each thread keeps its model, where BlazeFL's own FedAvg builds one for each client.
"""

import threading
from typing import Any

import torch
from blazefl.contrib import FedAvgBaseServerHandler
from blazefl.core import ThreadPoolClientTrainer, deserialize_model, serialize_model
from torch import Tensor

from bench.speed.trial import Trial


class Trainer(ThreadPoolClientTrainer):  # type: ignore[misc]
    def __init__(self, trial: Trial) -> None:
        self.num_parallels, self.device, self.device_count = trial.processes, trial.device, 1
        self.cache: list[Tensor] = []
        self.stop_event = threading.Event()
        self._trial, self._loaders = trial, trial.loaders()
        self._idle = [trial.model() for _ in range(trial.processes)]

    def worker(self, cid: int, device: str, payload: Tensor, stop_event: Any) -> Any:
        model = self._idle.pop()
        deserialize_model(model, payload)
        self._trial.workload.train(model, self._loaders[cid], torch.device(device))
        trained = serialize_model(model)
        self._idle.append(model)
        return trained

    def uplink_package(self) -> list[Tensor]:
        package, self.cache = self.cache, []
        return package


def main(trial: Trial) -> None:
    torch.set_num_threads(trial.threads)
    model, trainer = trial.model(), Trainer(trial)
    weights = serialize_model(model)
    for round in range(1, trial.rounds + 1):
        trainer.local_process(weights, cohort := trial.begin(round))
        sizes = [trial.workload.sizes[client] for client in cohort]
        weights = FedAvgBaseServerHandler.aggregate(trainer.uplink_package(), sizes)
        trial.end()
    deserialize_model(model, weights)
    trial.finish(model.state_dict())


if __name__ == "__main__":
    main(Trial.given())
