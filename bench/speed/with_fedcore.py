"""fedcore as users run it: worker processes, the event log, and every update validated.

The settings are the defaults, except that "fast" is `LocalSGD(fast=True)`, "durable" adds a run
folder, and "tuned" sets `overlap` and one block for each worker.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct
from torch import nn
from torch.utils.data import DataLoader

from bench.speed.trial import Trial
from bench.speed.workloads import BATCH, LR
from fedcore import ClientData, Context, Federation, FLTask, TrainResult, executors, federate
from fedcore.events import RoundCompleted
from fedcore.ports.policy import SampleRequest
from fedcore.ports.task import Task
from fedcore.subscribers import Subscription
from fedcore.training import LocalSGD


class SameCohorts(Struct, frozen=True):
    """The clients that the other runners draw. Like the default sampler, it reads no log."""

    trial: Trial
    reads_store: ClassVar[bool] = False

    def sample(self, draw: SampleRequest) -> list[int]:
        return self.trial.begin(draw.round)


def own_trainer(trial: Trial) -> Task:
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader[Any], context: Context) -> TrainResult:
        return TrainResult(loss=trial.workload.train(model, data, context.device))

    return FLTask.from_trainer_and_tester(train)


def main(trial: Trial, flags: list[str]) -> None:
    fast, tuned = "fast" in flags, "tuned" in flags
    task = (
        LocalSGD(lr=LR, batch_size=BATCH, shuffle=False, fast=True) if fast else own_trainer(trial)
    )
    data: Sequence[Any] = trial.datasets() if fast else trial.loaders()
    federation = Federation(
        task,
        trial.model(),
        {client: ClientData(train=examples) for client, examples in enumerate(data)},
        trial.rounds,
        cohort=trial.workload.cohort,
        sampler=SameCohorts(trial),
        executor=executors.Processes(workers=trial.processes),
        overlap=trial.name != "big" if tuned else None,  # It holds one more copy of the weights.
        block_size=math.ceil(trial.workload.cohort / trial.processes) if tuned else None,
        subscribers=[Subscription(lambda event: trial.end(event.time), kinds=(RoundCompleted,))],
        run_dir=Path(trial.outputs, "run") if "durable" in flags else None,
    )
    trial.finish(federation.run().weights)


if __name__ == "__main__":
    main(Trial.given(), sys.argv[2:])
