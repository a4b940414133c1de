"""What the cluster adapters do about GPUs, as far as it can be seen without one."""

import os
from datetime import timedelta

import pytest
import torch.distributed as dist

from fedcore.errors import InvalidInput
from fedcore_adapters.distributed.nccl import nccl_pair
from fedcore_adapters.ray import RayExecutor
from tests import small


def test_a_ray_driver_needs_no_gpu_but_its_workers_do():
    small.federation(executor=RayExecutor(), device="cuda:7")
    with pytest.raises(InvalidInput, match="needs a GPU for each worker"):
        small.federation(executor=RayExecutor(gpus=0), device="cuda")
    with pytest.raises(InvalidInput, match="is unknown"):
        small.federation(executor=RayExecutor(), device="gpu")


@pytest.mark.parametrize(
    ("cards", "free", "share", "room"),
    [
        ([2], 2, 0.4, 4),  # Two on each card, though 2 / 0.4 is 5.
        ([2], 2, 0.6, 2),
        ([1], 0.3, 0.1, 3),  # Although 0.3 / 0.1 is a little under 3.
        ([4, 4], 1.5, 0.25, 6),
        ([3, 3], 6, 2, 2),  # One on each node.
        ([0], 0, 1, 1),  # The cluster may grow.
    ],
)
def test_each_ray_worker_must_fit_on_one_card_or_node(monkeypatch, cards, free, share, room):
    from fedcore_adapters.ray import connection

    nodes = [{"Alive": True, "Resources": {"CPU": 64, "GPU": count}} for count in cards]
    dead = {"Alive": False, "Resources": {"CPU": 64, "GPU": 8}}
    monkeypatch.setattr(connection.ray, "nodes", lambda: [*nodes, dead])
    monkeypatch.setattr(connection.ray, "available_resources", lambda: {"CPU": 64, "GPU": free})
    demand = {"num_cpus": 1, "num_gpus": share, "resources": {}}
    assert connection.room_for(demand, at_most=100) == room


@pytest.mark.parametrize("hosts", [None, "0"])
def test_nccl_is_asked_to_raise_and_the_hosts_setting_is_kept(monkeypatch, hosts):
    name = "TORCH_NCCL_BLOCKING_WAIT"
    monkeypatch.setattr(os, "environ", {} if hosts is None else {name: hosts})
    monkeypatch.setattr(dist, "ProcessGroupNCCL", lambda *_: os.environ[name], raising=False)
    assert nccl_pair(None, 0, timedelta(seconds=1)) == "1"
    assert os.environ.get(name) == hosts
