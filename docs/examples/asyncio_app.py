"""A federation inside an asyncio application that goes on with its own work.

The application follows the run's events, adds one of its own, and stops the run when the model is
good enough. Run it again, and it continues from runs/asyncio-app.
"""

import asyncio

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedcore import Federation, FLTask, TestResult, TrainResult, data, events, federate
from fedcore.checkpointing import KeepBest, KeepLastN


@federate.trainer.pytorch
def train(model: nn.Module, loader: DataLoader, lr: float) -> TrainResult:
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    return TrainResult(loss=loss.item())


@federate.tester.pytorch
@torch.no_grad()
def test(model: nn.Module, rows: TensorDataset) -> TestResult:
    images, labels = rows.tensors
    scores = model(images)
    accuracy = (scores.argmax(1) == labels).float().mean()
    return TestResult(nn.functional.cross_entropy(scores, labels), {"accuracy": accuracy})


class ModelApproved(events.Event, frozen=True):
    accuracy: float


async def main() -> None:
    ticks = 0

    async def own_work() -> None:
        nonlocal ticks
        while True:
            await asyncio.sleep(0.01)
            ticks += 1

    torch.manual_seed(0)
    digits = data.load(clients=5)
    federation = Federation(
        task=FLTask.from_trainer_and_tester(train, test),
        model=nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        clients=digits.clients,
        rounds=200,
        config={"lr": 0.3},
        test_data=digits.test,
        checkpointing=KeepLastN(1) | KeepBest("accuracy", "highest"),
        run_dir="runs/asyncio-app",
        strict=True,
    )

    work = asyncio.create_task(own_work())
    async with federation.start() as run:
        async for event in run.events(events.RoundCompleted):
            accuracy = event.metrics["test"]["accuracy"]
            print(f"Round {event.round}: {accuracy:.1%}")
            if accuracy >= 0.93:
                run.publish(ModelApproved(accuracy))
                await run.stop()
                break
        result = await run.result()
    work.cancel()

    approved = result.store.events(ModelApproved)[-1]
    print(
        f"Reached {approved.accuracy:.1%} in {result.rounds} rounds, "
        f"while the application ticked {ticks} times."
    )


asyncio.run(main())
