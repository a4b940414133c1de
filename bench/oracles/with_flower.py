"""Run in Flower's venv: its strategies aggregate replies that are made here, with no server."""

import json
import logging
import sys
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as strategies


def fit(case: dict[str, Any]) -> Any:
    strategy = getattr(strategies, case["strategy"])(**case["settings"])
    clients = [(np.array(x), np.array(y).ravel()) for x, y in case["clients"]]
    weights = np.zeros(clients[0][0].shape[1])
    adaptive = hasattr(strategy, "v_t")
    if adaptive:  # Reddi et al. start v at tau squared or above, and Flower at 0.
        strategy.v_t = {"w": np.full_like(weights, strategy.tau**2)}
    for round in range(1, case["rounds"] + 1):
        strategy.current_arrays = {"w": weights} if adaptive else ArrayRecord({"w": Array(weights)})
        replies = [_reply(node, weights, x, y, case) for node, (x, y) in enumerate(clients)]
        weights = strategy.aggregate_train(round, replies)[0]["w"].numpy()
    return weights.tolist()


def _reply(node: int, weights: Any, x: Any, y: Any, case: dict[str, Any]) -> Any:
    for _ in range(case["steps"]):
        weights = weights - case["lr"] * 2 * x.T @ (x @ weights - y) / len(y)
    content = {
        "arrays": ArrayRecord({"w": Array(weights)}),
        "metrics": MetricRecord({"num-examples": len(y)}),
    }
    metadata = Metadata(
        run_id=1,
        message_id="",
        src_node_id=node,
        dst_node_id=0,
        reply_to_message_id="",
        group_id="",
        created_at=0,
        ttl=1,
        message_type="train",
    )
    return Message(content=RecordDict(content), metadata=metadata)


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)
    print(json.dumps([fit(case) for case in json.load(sys.stdin)]))
