"""Programs written against release 0.1.0. They run on that release too, so never update them."""

import torch
from torch import nn
from torch.nn.utils import skip_init
from torch.utils.data import DataLoader, TensorDataset

from fedcore import (
    ClientData,
    Context,
    Federation,
    FLTask,
    TestResult,
    TrainResult,
    executors,
    federate,
    strategies,
)
from fedcore.compression import Half, Quantize, TopK
from fedcore.platform import GenericPlatform
from fedcore.ports.stage import Receipt, Server, Stage, Visit
from fedcore.privacy import AdaptiveClipping, CentralDP, LocalDP, SecureAggregation
from fedcore_adapters.huggingface import FedLoRA, KeepOptimizer, LearningRateScope

SITES = ("east", "north", "south", "west")
HALFWAY, ROUNDS = 2, 4
KEY = "a key that guards nothing"


class Anonymous(GenericPlatform):
    def get_platform_context(self):
        return {}


class Handshake(Stage, frozen=True):
    """A user's stage, with every kind of hook on the plain base class."""

    shift: float = 0.01

    def brief(self, cohort, server: Server):
        assert super().brief(cohort, server) is None
        return server.ask(dict.fromkeys(cohort, b"abc"))

    def answer(self, message, client, memory):
        memory["heard"] = len(message)
        return message[:2]

    def send(self, update, visit: Visit):
        for tensor in update.delta.values():
            tensor += self.shift * (visit.memory["heard"] + len(visit.note))
        return update

    def receive(self, update, receipt: Receipt):
        for tensor in update.delta.values():
            tensor -= self.shift * 4
        return update


class Halve(Stage, frozen=True):
    """A user's stage with no client half, which sites need not have."""

    def step(self, delta, total, server):
        return {name: tensor / 2 for name, tensor in delta.items()}


def filled(model):
    """Values that owe nothing to any random generator."""
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            steps = torch.arange(parameter.numel()).view(parameter.shape)
            parameter.copy_(((steps * 7 + number * 3) % 11 - 5) / 16)
    return model


def net():
    layers = skip_init(nn.Linear, 4, 6), nn.BatchNorm1d(6), nn.ReLU(), skip_init(nn.Linear, 6, 2)
    return filled(nn.Sequential(*layers))


def adapted():
    from peft import LoraConfig, get_peft_model

    base = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
    return filled(get_peft_model(base, LoraConfig(r=2, target_modules=["0", "2"])))


def data_of(site):
    place = SITES.index(site)
    steps = torch.arange(4 * (8 + 4 * place)).view(-1, 4)
    x = ((steps * 5 + place) % 13 - 6) / 4
    rows = TensorDataset(x, (x[:, 0] > x[:, 3]).long())
    return ClientData(train=DataLoader(rows, 4), test=DataLoader(rows, 32))


@federate.trainer.pytorch
def train(model: nn.Module, data: DataLoader, context: Context, lr: float = 0.1) -> TrainResult:
    turns = context.state["turns"] = context.state.get("turns", 0) + 1
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=lr / turns, momentum=0.5)
    for x, y in data:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    context.log("turn", turns)
    return TrainResult(loss=loss, metrics={"turns": turns})


@federate.tester.pytorch
def evaluate(model: nn.Module, data: DataLoader) -> TestResult:
    x, y = next(iter(data))
    return TestResult(loss=nn.functional.cross_entropy(model(x), y))


TASK = FLTask.from_trainer_and_tester(train, evaluate)

_DP = {"delta": 1e-5, "clip": 0.5, "key": KEY}
RUNS = {
    "fedavg": lambda: {"cohort": 3},
    "fedavgm": lambda: {"strategy": strategies.FedAvgM()},
    "fedadam-ema": lambda: {"strategy": strategies.FedAdam() | strategies.EMA()},
    "fedyogi-fedprox": lambda: {"strategy": strategies.FedYogi() | strategies.FedProx(0.1)},
    "fedadagrad": lambda: {"strategy": strategies.FedAdagrad()},
    "fednova": lambda: {"strategy": strategies.FedNova()},
    "scaffold": lambda: {"strategy": strategies.Scaffold(), "cohort": 3},
    "fedbuff": lambda: {"strategy": strategies.FedBuff(buffer=2)},
    "synchronous": lambda: {"strategy": strategies.Synchronous()},
    "median": lambda: {"strategy": strategies.Median()},
    "multikrum": lambda: {"strategy": strategies.MultiKrum()},
    "fedbn": lambda: {"strategy": strategies.FedBN()},
    "fedper": lambda: {"strategy": strategies.FedPer()},
    "keeplocal": lambda: {"strategy": strategies.KeepLocal("0")},
    "topk-quantize": lambda: {"compression": [TopK(0.5), Quantize()]},
    "half": lambda: {"compression": Half()},
    "central-dp": lambda: {
        "privacy": CentralDP(epsilon=200, adaptive=AdaptiveClipping(), **_DP),
        "cohort": 3,
    },
    "local-dp": lambda: {"privacy": LocalDP(noise_multiplier=0.01, **_DP)},
    "secure-aggregation": lambda: {"privacy": SecureAggregation()},
    "lora-average": lambda: {"strategy": FedLoRA() | KeepOptimizer(), "model": adapted()},
    "lora-frozen-a": lambda: {"strategy": FedLoRA("frozen_a"), "model": adapted()},
    "lora-svd": lambda: {"strategy": FedLoRA("svd"), "model": adapted()},
    "own-stages": lambda: {"strategy": strategies.FedAvg() | Handshake() | Halve()},
}
"""The settings of each stored run."""

SERVED = {
    "plain": lambda: {"strategy": strategies.FedAdam() | Halve(), "config": {"lr": 0.2}},
    "scaffold": lambda: {"strategy": strategies.Scaffold() | strategies.FedBN()},
    "stacked": lambda: {
        "strategy": strategies.FedProx(0.1)
        | strategies.FedNova()
        | strategies.FedPer()
        | strategies.KeepLocal("0.bias")
        | KeepOptimizer()
        | LearningRateScope("round")
        | Handshake(),
        "compression": [TopK(0.5), Quantize()],
    },
    "secure": lambda: {"privacy": [CentralDP(noise_multiplier=0.01, **_DP), SecureAggregation()]},
    "local-dp": lambda: {
        "privacy": LocalDP(noise_multiplier=0, delta=1e-5, clip=0.5),
        "compression": Half(),
    },
    "lora": lambda: {"strategy": FedLoRA("frozen_a"), "model": adapted()},
}
"""The settings of each run over HTTP. Between them they have every stage with a client half."""


class Halfway:
    def stopping(self, round, store):
        return "halfway" if round >= HALFWAY else None


def federation(**settings):
    defaults = {
        "task": TASK,
        "model": net(),
        "clients": {site: data_of(site) for site in SITES},
        "rounds": ROUNDS,
        "executor": executors.InProcess(),
        "platform": Anonymous(),
    }
    return Federation(**defaults | settings)
