"""Run in Flower's venv, at its fastest: as many nodes as a cohort, and a Ray actor a core."""

import logging
from functools import cache
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn
from torch.utils.data import DataLoader

from bench.speed.trial import Trial


@cache
def _kept(settings: str) -> tuple[Trial, nn.Module, list[DataLoader[Any]]]:
    """What an actor builds once, rather than for each message."""
    trial = Trial.given(settings)
    torch.set_num_threads(trial.threads)
    return trial, trial.model(), trial.loaders()


def train(message: Any, context: Any) -> Any:
    config = message.content["config"]
    trial, model, loaders = _kept(config["trial"])
    client = config["cohort"][int(context.node_config["partition-id"])]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loss = trial.workload.train(model, loaders[client], torch.device(trial.device))
    metrics = MetricRecord({"num-examples": trial.workload.sizes[client], "loss": loss})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def main(settings: str) -> None:
    trial = Trial.given(settings)
    nodes = trial.workload.cohort

    class SameCohorts(FedAvg):  # type: ignore[misc]
        def configure_train(self, round: int, arrays: Any, config: Any, grid: Any) -> Any:
            config["trial"], config["cohort"] = settings, trial.begin(round)
            return super().configure_train(round, arrays, config, grid)

    def note(round: int, arrays: Any) -> None:
        if round:
            trial.end()

    def serve(grid: Any, context: Any) -> None:
        logging.getLogger("flwr").setLevel(logging.WARNING)
        strategy = SameCohorts(
            fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes
        )
        start = ArrayRecord(trial.model().state_dict())
        result = strategy.start(grid, start, num_rounds=trial.rounds, evaluate_fn=note)
        trial.finish(result.arrays.to_torch_state_dict())

    server, client = ServerApp(), ClientApp()
    server.main()(serve)
    client.train()(train)
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": int(trial.device == "cuda")},
        "init_args": {"num_cpus": trial.processes, "include_dashboard": False},
    }
    run_simulation(server, client, nodes, backend_config=backend)


if __name__ == "__main__":
    import sys

    # Under its own name, actors import this module, and so keep its cache between messages.
    from bench.speed import with_flower

    with_flower.main(sys.argv[1])
