"""fedcore as users run it: worker processes, the event log, and every update validated.

Like the peers, it is at its fastest settings: `overlap`, one block for each worker with the
user's own trainer, and for `LocalSGD`, `channels_last`, `fused` and `together`.
"""

import math
import sys
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.speed.trial import Trial
from bench.speed.workloads import BATCH, CLIENTS, LR
from fedcore import ClientData, Context, Federation, FLTask, TrainResult, executors, federate
from fedcore.events import RoundCompleted
from fedcore.ports.policy import SampleRequest
from fedcore.ports.task import Task
from fedcore.subscribers import Subscription
from fedcore.training import LocalSGD

_ON_A_CPU = {"mlp": 5, "cnn": 1}
"""How many clients to train together, if not a worker's whole share: what fits in the cache."""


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


def main(trial: Trial, *, built_in: bool, durable: bool) -> None:
    data: list[Any]
    share = math.ceil(trial.workload.cohort / trial.processes)
    if built_in:
        together = _ON_A_CPU.get(trial.name, share) if trial.device == "cpu" else share
        task: Task = LocalSGD(
            lr=LR,
            batch_size=BATCH,
            shuffle=False,
            together=together,
            channels_last=True,
            fused=True,
        )
        data = [TensorDataset(*trial.examples(client)) for client in range(CLIENTS)]
    else:
        task, data = own_trainer(trial), trial.loaders()
    federation = Federation(
        task,
        trial.model(),
        {client: ClientData(train=examples) for client, examples in enumerate(data)},
        trial.rounds,
        cohort=trial.workload.cohort,
        sampler=SameCohorts(trial),
        executor=executors.Processes(workers=trial.processes),
        overlap=trial.name != "big",  # It would hold one more copy of the weights.
        block_size=None if built_in else share,
        subscribers=[Subscription(lambda event: trial.end(event.time), kinds=(RoundCompleted,))],
        run_dir=Path(trial.outputs, "run") if durable else None,
    )
    trial.finish(federation.run().weights)


if __name__ == "__main__":
    main(Trial.given(), built_in="built-in" in sys.argv, durable="durable" in sys.argv)
