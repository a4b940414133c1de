"""The cost of secure aggregation, beside Flower's SecAgg+.

Clients do not train: each adds a fixed ramp to the weights. Both systems use one worker a core,
the same groups and a majority threshold. A time is the median round, without the first.
"""

import json
import os
import statistics
from argparse import ArgumentParser, Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from bench.machine import peer_python
from bench.sandbox import run_offline
from fedcore import ClientData, Federation, FLTask, TrainResult, events, executors, federate
from fedcore.privacy import SecureAggregation

EXAMPLES = 60_000
TARGET = 1 / 3


@federate.trainer.pytorch
def shift(model: nn.Linear, data: Dataset[float]) -> TrainResult:
    model.weight.detach().add_(torch.linspace(-1, 1, model.in_features) * data[0])
    return TrainResult(loss=0.0, examples=EXAMPLES)


def with_fedcore(options: Namespace, privacy: SecureAggregation | None) -> dict[str, Any]:
    count, model = options.clients, nn.Linear(options.parameters, 1, bias=False)
    nn.init.zeros_(model.weight)
    result = Federation(
        task=FLTask.from_trainer_and_tester(shift),
        model=model,
        clients={place: ClientData(train=[(place + 1) / count]) for place in range(count)},
        rounds=options.rounds,
        privacy=privacy,
        executor=executors.Processes(workers=os.cpu_count()),
    ).run()
    ends = [event.time for event in result.store.events(events.RoundCompleted)]
    exact = torch.linspace(-1, 1, options.parameters) * options.rounds * (count + 1) / count / 2
    return {
        "seconds": statistics.median(b - a for a, b in pairwise(ends)),
        "error": float((result.weights["weight"] - exact).abs().max()),
    }


def with_flower(options: Namespace, group: int) -> dict[str, Any]:
    python = peer_python("flower", "flwr[simulation]==1.42.*")
    sizes = (options.clients, options.parameters, options.rounds, EXAMPLES, group)
    output = run_offline(python, Path(__file__).with_name("with_flower.py"), *sizes)
    found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return {"seconds": statistics.median(found["seconds"][1:]), "error": found["error"]}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--parameters", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=4, help="at least 2")
    parser.add_argument("--neighbours", type=int, help="an even number; the default is everyone")


def measure(options: Namespace) -> tuple[list[dict[str, Any]], bool]:
    group = options.neighbours + 1 if options.neighbours else options.clients
    plain = with_fedcore(options, None)
    ours = with_fedcore(options, SecureAggregation(neighbours=options.neighbours))
    theirs = with_flower(options, group)
    rows = {"fedcore, unprotected": plain, "fedcore, secure": ours, "Flower SecAgg+": theirs}
    print("| | Seconds a round | Largest error in a weight |", "|---" * 3 + "|", sep="\n")
    for name, row in rows.items():
        print(f"| {name} | {row['seconds']:.2f} | {row['error']:.0e} |")
    ratio = ours["seconds"] / theirs["seconds"]
    print(f"fedcore takes {ratio:.2f} of Flower's time; the target is {TARGET:.2f} or less.")
    passed = ratio <= TARGET and ours["error"] < 1e-5
    return [{"system": name, **row} for name, row in rows.items()], passed
