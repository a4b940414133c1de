"""Federations small enough to work out by hand."""

import torch
from torch import nn
from torch.utils.data import Dataset

from fedcore import ClientData, Context, Federation, FLTask, TestResult, TrainResult, federate
from fedcore.executors import InProcess


class Point(nn.Module):
    """A parameter and a buffer, which both start at the origin."""

    def __init__(self, size=1):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(size, dtype=torch.float64))


class Bowl(Dataset):
    """A client whose loss is curvature / 2 * |w - centre|^2."""

    def __init__(self, centre, curvature=1.0, steps=2, examples=1):
        self.centre = torch.tensor(centre, dtype=torch.float64).reshape(-1)
        self.curvature, self.steps, self.examples = curvature, steps, examples

    def __len__(self):
        return self.examples

    def loss(self, model):
        return self.curvature / 2 * (model.w - self.centre).square().sum()


def sgd(lr=0.5, **settings):
    return descending(lambda parameters: torch.optim.SGD(parameters, lr, **settings))


def descending(make_optimizer):
    def train(model, bowl, context):
        optimizer = make_optimizer(model.parameters())
        for _ in range(bowl.steps):
            optimizer.zero_grad()
            bowl.loss(model).backward()
            optimizer.step()

    return train


def shift(model, bowl, context):
    """The client's delta is its centre, whatever the weights."""
    model.w.data += bowl.centre
    model.seen += bowl.centre


def run(strategy, bowls, train=shift, rounds=1, model=None, **settings):
    """`train(model, bowl, context)` may return the loss. The test's "w" is the first weight."""

    @federate.trainer.pytorch
    def trainer(model: nn.Module, data: Dataset, context: Context) -> TrainResult:
        return TrainResult(loss=train(model, data, context))

    @federate.tester.pytorch
    def tester(model: nn.Module, data: Dataset) -> TestResult:
        return TestResult(metrics={"w": next(model.parameters()).ravel()[0].item()})

    return Federation(
        task=FLTask.from_trainer_and_tester(trainer, tester),
        model=model or Point(len(bowls[0].centre)),
        clients={name: ClientData(train=bowl) for name, bowl in enumerate(bowls)},
        rounds=rounds,
        strategy=strategy,
        test_data=bowls[0],
        executor=InProcess(),
        **settings,
    ).run()


def path(*args, **settings):
    """The first weight after each round."""
    return list(run(*args, **settings).store.series("w").values())


def final(*args, **settings):
    return run(*args, **settings).weights["w"].tolist()
