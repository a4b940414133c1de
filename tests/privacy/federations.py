"""Federations whose clients' updates are given, so that every sum is known."""

import torch
from torch import nn
from torch.utils.data import Dataset

from fedcore import ClientData, Context, Federation, FLTask, TrainResult, executors, federate
from fedcore.events import PrivacySpent

KEY = "the key of a test, which is no secret"


class Vector(nn.Module):
    def __init__(self, size=2):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size))


class Move(Dataset):
    """A client that adds `change` to the model's tensors, or fails if it is None."""

    def __init__(self, change, examples=1):
        self.change, self.examples = change, examples

    def __len__(self):
        return self.examples


@federate.trainer.pytorch
def move(model: nn.Module, data: Dataset, context: Context) -> TrainResult:
    if data.change is None:
        raise RuntimeError("this client is broken")
    tensors = model.state_dict()
    for name, change in (data.change if type(data.change) is dict else {"w": data.change}).items():
        tensors[name] += torch.as_tensor(change)
    context.log("progress", 1)
    return TrainResult(loss=0.25)


def federation(changes, privacy, *, model=None, rounds=1, **settings):
    moves = [change if isinstance(change, Move) else Move(change) for change in changes]
    return Federation(
        **{
            "task": FLTask.from_trainer_and_tester(move),
            "model": Vector() if model is None else model,
            "clients": {name: ClientData(train=data) for name, data in enumerate(moves)},
            "rounds": rounds,
            "privacy": privacy,
            "executor": executors.InProcess(),
        }
        | settings
    )


def run(changes, privacy, **settings):
    return federation(changes, privacy, **settings).run()


def epsilons(result):
    return [charge.epsilon for charge in result.store.events(PrivacySpent)]


def metric(result, name):
    return list(result.store.series(name, "train").values())
