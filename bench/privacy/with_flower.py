"""Run in Flower's venv: SecAgg+ on the workload of `secure.py`. Prints one line of JSON."""

import json
import os
import sys
import time
from itertools import pairwise
from typing import Any

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.simulation import run_simulation


def main(clients: int, parameters: int, rounds: int, examples: int, group: int) -> None:
    ramp = np.linspace(-1, 1, parameters, dtype=np.float32)

    class Shift(NumPyClient):  # type: ignore[misc]
        def __init__(self, place: int) -> None:
            self.share = (place + 1) / clients

        def fit(self, weights: list[Any], config: Any) -> Any:
            step = np.linspace(-1, 1, parameters, dtype=np.float32) * self.share
            return [weights[0].astype(np.float32) + step], examples, {}

    ends: list[float] = []
    errors: list[float] = []

    def note(round: int, weights: list[Any], config: Any) -> None:
        ends.append(time.monotonic())
        errors.append(float(np.abs(weights[0] - ramp * round * (clients + 1) / clients / 2).max()))

    def serve(grid: Any, context: Any) -> None:
        strategy = FedAvg(
            min_fit_clients=clients,
            min_available_clients=clients,
            fraction_evaluate=0,
            evaluate_fn=note,
            initial_parameters=ndarrays_to_parameters([np.zeros_like(ramp)]),
        )
        secure = SecAggPlusWorkflow(group, group // 2 + 1, max_weight=examples)
        legacy = LegacyContext(context, ServerConfig(num_rounds=rounds), strategy)
        DefaultWorkflow(fit_workflow=secure)(grid, legacy)

    def client(context: Any) -> Any:
        return Shift(context.node_config["partition-id"]).to_client()

    server = ServerApp()
    server.main()(serve)
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": os.cpu_count(), "include_dashboard": False},
    }
    run_simulation(
        server, ClientApp(client, mods=[secaggplus_mod]), clients, backend_config=backend
    )
    print(json.dumps({"seconds": [b - a for a, b in pairwise(ends)], "error": errors[-1]}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
