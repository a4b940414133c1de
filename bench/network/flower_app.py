"""The Flower app: copied with `workload.py` into a project of its own by `with_flower.py`."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from .workload import mlp, one_epoch

client = ClientApp()
server = ServerApp()


def train(message: Any, context: Any) -> Any:
    x, y = torch.load(context.node_config["data"])
    model = mlp()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    one_epoch(model, x, y)
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def serve(grid: Any, context: Any) -> None:
    config, ends = context.run_config, []
    clients = config["clients"]
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(mlp().state_dict()),
        num_rounds=config["rounds"],
        evaluate_fn=lambda round, arrays: ends.append(time.time()),
    )
    torch.save(result.arrays.to_torch_state_dict(), Path(config["folder"], "weights.pt"))
    Path(config["folder"], "ends.json").write_text(json.dumps(ends[1:]))


client.train()(train)
server.main()(serve)
