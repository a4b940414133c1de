"""Tests that need a real Ray cluster. test_ray.py runs them in a sandbox."""

import os
import signal
import threading
import time
from contextlib import suppress

import pytest
import ray
import torch
from ray.cluster_utils import Cluster

from fedcore import FedcoreError, events, testing
from fedcore.weights import weights_sha256
from fedcore_adapters.ray import RayExecutor
from tests.adapters.cluster import seeded
from tests.adapters.cluster.sandbox import wait_until

NODE = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 100 << 20}


def insisting(start):
    """A node gives up if its agent takes 15 seconds to start, which no setting changes."""
    for _ in range(3):
        with suppress(Exception):
            return start()
    return start()


@pytest.fixture(scope="module")
def cluster():
    head = {**NODE, "include_dashboard": False}
    cluster = insisting(lambda: Cluster(initialize_head=True, head_node_args=head))
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def connected(cluster):
    ray.init(cluster.address, ignore_reinit_error=True)
    return cluster


def test_a_run_with_no_room_says_so_and_leaves_no_connection(cluster):
    handler = signal.getsignal(signal.SIGTERM)
    executor = RayExecutor(workers=1, cpus=64, address=cluster.address, patience=1)
    with pytest.raises(FedcoreError, match=r"no worker for 1 seconds.*'num_cpus': 64"):
        seeded.federation(executor=executor).run()
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.skipif(torch.cuda.is_available(), reason="the node's GPU is to be make-believe")
def test_a_gpu_is_checked_by_the_worker_and_not_by_the_driver(connected):
    federation = seeded.federation(executor=RayExecutor(workers=1), device="cuda")
    with pytest.raises(FedcoreError, match="worker cannot start: device='cuda' is not available"):
        federation.run()


def test_conformance(connected):
    testing.check_executor(RayExecutor(workers=1))


def test_a_lost_node_and_a_lost_actor_change_nothing(connected, tmp_path, monkeypatch):
    doomed = insisting(lambda: connected.add_node(**NODE))
    wait_until(lambda: ray.available_resources().get("CPU") == 2)
    doomed_id, marker = doomed.node_id, tmp_path / "trapped"
    hold = seeded.trap(
        marker,
        lambda: ray.get_runtime_context().get_node_id() == doomed_id,
        lambda: time.sleep(600),
    )
    end = seeded.trap(tmp_path / "again", lambda: True, lambda: os._exit(1), round=5)
    reserved, puts, put = [], [], ray.put

    def interlude(context):
        hold(context)
        end(context)

    def kill():
        wait_until(marker.exists)
        wait_until(lambda: ray.available_resources().get("GPU") == 1.5)
        reserved.append("a quarter of each node's GPU")
        connected.remove_node(doomed, allow_graceful=False)

    monkeypatch.setattr(ray, "put", lambda value: puts.append(value) or put(value))
    threading.Thread(target=kill, daemon=True).start()
    # With a time limit the driver knows which client was running, and still must not blame it.
    executor = RayExecutor(gpus=0.25)
    result = seeded.federation(interlude, executor=executor, client_timeout=500, overlap=True).run()

    assert weights_sha256(result.weights) == seeded.expected_sha256()
    assert not result.store.events(events.ClientFailed)
    assert reserved
    assert (tmp_path / "again").exists()
    size = sum(tensor.nbytes for tensor in result.weights.values())
    _model_and_data, *broadcasts = puts
    assert sum(value.nbytes >= size for value in broadcasts) == seeded.ROUNDS + 1
    assert ray.is_initialized()
    wait_until(lambda: ray.available_resources().get("CPU") == 1)
